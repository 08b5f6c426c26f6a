"""Compile each CUDA source to the .ptx file beside it, with NVRTC. Needs no GPU and no toolkit.

python3 scripts/build_ptx.py
python3 scripts/build_ptx.py kernels/reshape.cu
python3 scripts/build_ptx.py --check
"""

import argparse
import ctypes
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE_STEMS = ("kernels/*", "benches/src/*", "examples/*", "tests/**/*")

# Another version writes other bytes, and a later one writes PTX that a CUDA 12.0 driver refuses.
NVRTC_PACKAGE, NVRTC_VERSION = "nvidia-cuda-nvrtc-cu12", "12.0.140"
NVRTC_LIBRARY = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
# The last option keeps a header in the working directory from standing in for a sibling.
OPTIONS = ("-arch=compute_70", "-std=c++17", "-default-device", "--no-source-include")
# A fused multiply-add rounds once where Rust rounds twice, so a kernel and its twin would differ in
# the last bit. The other sources stand for applications' kernels, which have no twins.
LIBRARY_OPTIONS = (*OPTIONS, "--fmad=false", "--device-int128")


class BuildError(Exception):
    """Something for the user to put right."""


def c_strings(strings: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*strings)


class Nvrtc:
    def __init__(self) -> None:
        advice = f"In a virtual environment, run: pip install {NVRTC_PACKAGE}=={NVRTC_VERSION}"
        try:
            package = metadata.distribution(NVRTC_PACKAGE)
        except metadata.PackageNotFoundError:
            raise BuildError(f"NVRTC is not installed. {advice}") from None
        if package.version != NVRTC_VERSION:
            raise BuildError(f"NVRTC is {package.version}, not {NVRTC_VERSION}. {advice}")
        self.library = ctypes.CDLL(str(package.locate_file(NVRTC_LIBRARY)))
        self.library.nvrtcGetErrorString.restype = ctypes.c_char_p

    def compile(self, source: Path) -> bytes:
        """No path reaches the compiler, so the PTX is the same from any folder."""
        headers = sorted(source.parent.glob("*.cuh"))
        program = ctypes.c_void_p()
        self.call(
            "nvrtcCreateProgram",
            ctypes.byref(program),
            source.read_bytes(),
            source.name.encode(),
            len(headers),
            c_strings([header.read_bytes() for header in headers]),
            c_strings([header.name.encode() for header in headers]),
        )
        try:
            chosen = LIBRARY_OPTIONS if source.parent == ROOT / "kernels" else OPTIONS
            options = c_strings([option.encode() for option in chosen])
            status = self.library.nvrtcCompileProgram(program, len(options), options)
            # A clean compilation logs nothing, so this catches warnings as well as errors.
            if log := self.output("ProgramLog", program).decode(errors="replace").strip():
                raise BuildError(f"{shown(source)} does not compile cleanly:\n{log}")
            self.check("nvrtcCompileProgram", status)
            # NVRTC counts calls through a whole process, and puts that count in its comments.
            return re.sub(rb"// callseq \d+(, \d+)?", b"// call", self.output("PTX", program))
        finally:
            self.call("nvrtcDestroyProgram", ctypes.byref(program))

    def output(self, kind: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self.call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        self.call(f"nvrtcGet{kind}", program, text)
        return text.value

    def call(self, function: str, *arguments: object) -> None:
        self.check(function, self.library[function](*arguments))

    def check(self, function: str, status: int) -> None:
        if status != 0:
            raise BuildError(f"{function}: {self.library.nvrtcGetErrorString(status).decode()}")


def shown(path: Path) -> Path:
    return path.relative_to(ROOT) if path.is_relative_to(ROOT) else path


def find(suffix: str) -> list[Path]:
    return sorted(path for stem in SOURCE_STEMS for path in ROOT.glob(stem + suffix))


def build(nvrtc: Nvrtc, source: Path, *, check: bool) -> None:
    target = source.with_suffix(".ptx")
    ptx = nvrtc.compile(source)
    if target.exists() and target.read_bytes() == ptx:
        print(f"{shown(target)} is up to date")
    elif check:
        state = "stale" if target.exists() else "missing"
        raise BuildError(f"{shown(target)} is {state}. Run: python3 scripts/build_ptx.py")
    else:
        target.write_bytes(ptx)
        print(f"wrote {shown(target)}")


def problems(chosen: Sequence[Path], *, check: bool) -> list[str]:
    """Build or check every source, going on past those that fail."""
    nvrtc = Nvrtc()
    found = []
    for source in chosen or find(".cu"):
        try:
            build(nvrtc, source, check=check)
        except (BuildError, OSError) as error:
            found.append(str(error))
    if not chosen:
        orphans = [ptx for ptx in find(".ptx") if not ptx.with_suffix(".cu").exists()]
        found += [f"{shown(ptx)} has no source. Delete it." for ptx in orphans]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    everything = ", ".join(f"{stem}.cu" for stem in SOURCE_STEMS)
    parser.add_argument("sources", nargs="*", type=Path, help=f"by default {everything}")
    parser.add_argument(
        "--check",
        action="store_true",
        help="write nothing, and fail on a .ptx that is stale, missing or without a source",
    )
    arguments = parser.parse_args()
    for source in arguments.sources:
        if source.suffix != ".cu" or not source.is_file():
            parser.error(f"{source} is not a .cu file")

    try:
        found = problems([source.resolve() for source in arguments.sources], check=arguments.check)
    except (BuildError, OSError) as error:
        found = [str(error)]
    if found:
        sys.exit("\n".join(f"build_ptx.py: {problem}" for problem in found))


if __name__ == "__main__":
    main()
