//! The `pinframe` command: round trips, loads, benchmarks and a check of the machine.

mod args;
mod bench;
mod compare;
mod console;
mod contain;
mod doctor;
#[cfg(feature = "polars")]
mod frame;
mod input;
mod link;
mod load;
mod nvml;
mod output;
mod report;
mod roundtrip;
mod table;

use std::process::ExitCode;

use crate::args::{Args, Command};
use crate::console::Failure;

fn main() -> ExitCode {
    let Args { command, options } = Args::read();
    let outcome = match command {
        Command::Roundtrip(args) => roundtrip::run(&args, &options),
        Command::Load(args) => load::run(&args, &options),
        Command::Bench(args) => bench::run(&args, &options),
        Command::Doctor => doctor::run(&options),
    };
    match outcome {
        Ok(()) | Err(Failure::ReaderLeft) => ExitCode::SUCCESS,
        Err(Failure::Message(message)) => {
            console::complain(&message);
            ExitCode::FAILURE
        }
    }
}
