//! Telling from a file's metadata whether it is still the one that was opened.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{SystemTime, UNIX_EPOCH};

/// Files that are written within one tick of the system's clock get the same times.
const SETTLED_AFTER_SECONDS: i64 = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct FileStamp {
    pub(super) len: u64,
    modified: (i64, i64),
    inode: (u64, u64),
    inode_changed: (i64, i64),
    /// Whether the file is old enough that any replacement is sure to have another `inode_changed`.
    is_settled: bool,
}

impl FileStamp {
    pub(super) fn of(file: &Metadata) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
        Self {
            len: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
            inode: (file.dev(), file.ino()),
            inode_changed: (file.ctime(), file.ctime_nsec()),
            is_settled: file.ctime().saturating_add(SETTLED_AFTER_SECONDS) <= now,
        }
    }

    /// Returns whether the file seems unwritten. Both stamps must be of one open file.
    pub(super) fn has_contents_of(&self, earlier: &Self) -> bool {
        (self.len, self.modified) == (earlier.len, earlier.modified)
    }

    /// Returns whether the path still names the same file. A mounted object store may give a closed
    /// file a new inode number, so that alone does not count as a change.
    pub(super) fn is_same_file_as(&self, earlier: &Self) -> bool {
        let is_untouched = earlier.is_settled && self.inode_changed == earlier.inode_changed;
        self.has_contents_of(earlier) && (self.inode == earlier.inode || is_untouched)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_inode_is_a_new_file_unless_nothing_else_tells_of_a_change() {
        let old = FileStamp {
            len: 9,
            modified: (5, 0),
            inode: (1, 1),
            inode_changed: (5, 0),
            is_settled: true,
        };
        let fresh = FileStamp { is_settled: false, ..old };
        let renumbered = FileStamp { inode: (1, 2), ..old };
        let cases = [
            (old, FileStamp { inode_changed: (8, 0), ..old }, true),
            (old, renumbered, true),
            (fresh, renumbered, false),
            (old, FileStamp { inode_changed: (8, 0), ..renumbered }, false),
            (old, FileStamp { len: 10, ..old }, false),
            (old, FileStamp { modified: (5, 1), ..old }, false),
        ];
        for (earlier, later, is_same) in cases {
            assert_eq!(later.is_same_file_as(&earlier), is_same, "{earlier:?} and {later:?}");
        }
    }
}
