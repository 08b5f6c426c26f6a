//! HDF5 files: one dataset, or a group of equally long ones, as a table.

mod chunks;
mod conventions;
mod dataset;
mod packing;
mod raw;
mod text;
mod types;

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rust_hdf5::format::FormatError;
use rust_hdf5::{H5Dataset, H5File, H5Group, Hdf5Error, LinkClass};

use self::dataset::Hdf5Array;
use super::group::{ArrayGroup, no_column};
use super::input::InputFile;
use super::problem::list;
use super::{FileResult, Problem};
use crate::io::loader::ScanOptions;

/// No superblock is longer, and no file with a root group shorter.
const MIN_FILE_BYTES: usize = 100;

/// Hard links can form a cycle, which `rust_hdf5` does not reveal, so a search of the groups must
/// stop.
const MAX_GROUPS_SEARCHED: usize = 256;

pub(super) fn open(
    input: &Arc<InputFile>,
    scan: &ScanOptions,
) -> FileResult<ArrayGroup<Hdf5Array>> {
    if input.len < MIN_FILE_BYTES {
        return Err(Problem::CutOff("it ends inside its superblock".into()));
    }
    let h5 = H5File::options().best_effort_locking().open(input.path()?)?;
    input.check_not_replaced()?;
    let file = Hdf5File { input, h5, block: scan.block.as_deref().unwrap_or_default() };
    let path = match &scan.dataset {
        Some(path) => format!("/{}", path.trim_matches('/')),
        None => match (file.only_dataset(), &scan.columns) {
            // Among several datasets, the columns name some at the top of the file.
            (Err(Problem::Mismatch(_)), Some(names)) if file.has_any_at_the_top(names)? => {
                "/".into()
            }
            (only, _) => only?,
        },
    };
    match file.object(&path)? {
        Hdf5Object::Dataset(dataset) => {
            ArrayGroup::of_one(input, file.open_dataset(dataset, &path)?)
        }
        Hdf5Object::Group(group) => file.open_group(&group, &path, scan.columns.as_deref()),
        Hdf5Object::NoData(what) => Err(file.choose_another(&format!("{path} is {what}"))?),
        Hdf5Object::Dangling(why) => Err(file.choose_another(&format!("{path} {why}"))?),
        Hdf5Object::Missing => Err(file.choose_another(&format!("it has no {path}"))?),
    }
}

struct Hdf5File<'a> {
    input: &'a Arc<InputFile>,
    h5: H5File,
    block: &'a [Range<usize>],
}

/// What a path leads to, through any links.
enum Hdf5Object {
    Dataset(H5Dataset),
    Group(H5Group),
    /// An object that holds no data, with its description.
    NoData(&'static str),
    /// A broken link, with what is wrong with it.
    Dangling(String),
    Missing,
}

impl Hdf5File<'_> {
    fn object(&self, path: &str) -> FileResult<Hdf5Object> {
        if path == "/" {
            return Ok(Hdf5Object::Group(self.h5.root_group()));
        }
        let error = match self.h5.dataset(path) {
            Ok(dataset) if conventions::is_bare_dimension(&dataset) => {
                return Ok(Hdf5Object::NoData("a netCDF dimension without a variable"));
            }
            Ok(dataset) => return Ok(Hdf5Object::Dataset(dataset)),
            Err(error) => error,
        };
        if let Ok(group) = self.h5.root_group().group(&path[1..]) {
            return Ok(Hdf5Object::Group(group));
        }
        if self.h5.named_datatype(path).is_ok() {
            return Ok(Hdf5Object::NoData("a named datatype"));
        }
        match error {
            Hdf5Error::NotFound(_) => Ok(Hdf5Object::Missing),
            Hdf5Error::DanglingLink { target, .. } => {
                Ok(Hdf5Object::Dangling(format!("is a link to {target}, which does not exist")))
            }
            Hdf5Error::ExternalFileNotFound { file, .. } => {
                Ok(Hdf5Object::Dangling(format!("is a link into {file}, which does not exist")))
            }
            other => Err(other.into()),
        }
    }

    fn open_dataset(&self, dataset: H5Dataset, path: &str) -> FileResult<Hdf5Array> {
        Hdf5Array::open(self.input, dataset, path, self.block)
    }

    fn open_group(
        &self,
        group: &H5Group,
        path: &str,
        columns: Option<&[String]>,
    ) -> FileResult<ArrayGroup<Hdf5Array>> {
        conventions::check_group(group, path)?;
        let links = group.link_names()?;
        if links.is_empty() {
            return Err(self.choose_another(&format!("the group {path} is empty"))?);
        }
        ArrayGroup::of_entries(self.input, &links, columns, |name| {
            let path = join(path, name);
            match self.object(&path)? {
                Hdf5Object::Dataset(dataset) => self.open_dataset(dataset, &path).map(Some),
                Hdf5Object::NoData(_) => Ok(None),
                Hdf5Object::Group(_) => Err(no_column(&path, "is a group")),
                Hdf5Object::Dangling(why) => Err(no_column(&path, &why)),
                Hdf5Object::Missing => Err(no_column(&path, "leads to no dataset")),
            }
        })
    }

    fn has_any_at_the_top(&self, names: &[String]) -> FileResult<bool> {
        let paths: HashSet<_> = self.dataset_paths()?.into_iter().collect();
        Ok(names.iter().any(|name| paths.contains(&join("/", name))))
    }

    fn only_dataset(&self) -> FileResult<String> {
        let all = self.dataset_paths()?;
        let [only] = &all[..] else {
            return Err(choose_from(&all, &format!("it has {} datasets", all.len())));
        };
        if let Some((parent, _)) = only.rsplit_once('/').filter(|(parent, _)| !parent.is_empty())
            && let Hdf5Object::Group(group) = self.object(parent)?
        {
            conventions::check_group(&group, parent)?;
        }
        Ok(only.clone())
    }

    fn choose_another(&self, reason: &str) -> FileResult<Problem> {
        Ok(choose_from(&self.dataset_paths()?, reason))
    }

    /// Returns one path to each dataset that has values. Where there is at most one, links into
    /// other files count too, so that taking the only dataset leaves none of those out.
    fn dataset_paths(&self) -> FileResult<Vec<String>> {
        let mut paths: Vec<_> = self.h5.dataset_names()?.iter().map(|it| join("/", it)).collect();
        paths.retain(|path| !matches!(self.object(path), Ok(Hdf5Object::NoData(_))));
        if paths.len() <= 1 {
            paths.extend(self.external_links()?);
        }
        Ok(paths)
    }

    fn external_links(&self) -> FileResult<Vec<String>> {
        let mut links = Vec::new();
        let mut groups = vec![("/".to_owned(), self.h5.root_group())];
        let mut searched = 0;
        while let Some((path, group)) = groups.get(searched) {
            for name in group.link_names()? {
                if matches!(group.link_class(&name)?, LinkClass::External { .. }) {
                    links.push(join(path, &name));
                }
            }
            let mut children = Vec::new();
            for name in group.group_names()?.iter().take(MAX_GROUPS_SEARCHED - groups.len()) {
                children.push((join(path, name), group.group(name)?));
            }
            groups.extend(children);
            searched += 1;
        }
        Ok(links)
    }
}

fn join(group: &str, name: &str) -> String {
    format!("{}/{}", group.trim_end_matches('/'), name.trim_start_matches('/'))
}

fn choose_from(paths: &[String], reason: &str) -> Problem {
    Problem::Mismatch(match paths {
        [] => "it has no datasets".into(),
        _ => format!("{reason}; choose a dataset or a group from {}", list(paths.iter().cloned())),
    })
}

impl From<Hdf5Error> for Problem {
    fn from(error: Hdf5Error) -> Self {
        match error {
            Hdf5Error::Io(error) => match error.kind() {
                io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => Self::corrupt(error),
                _ => Self::Io(error),
            },
            Hdf5Error::Unsupported(detail)
            | Hdf5Error::Format(FormatError::UnsupportedFeature(detail)) => {
                Self::Unsupported(format!("{detail:.300}"))
            }
            other => Self::corrupt(other),
        }
    }
}
