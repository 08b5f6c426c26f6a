//! The legacy calendar of Spark and Hive, which is Julian before 15 October 1582. Arrow's is Gregorian throughout.

use super::footer::Footer;

/// The prefix of the metadata keys by which Spark tells its calendar.
const KEY_PREFIX: &str = "org.apache.spark.";

/// Hive gives this key the value `false` where its dates are in the legacy calendar.
const HIVE_KEY: &str = "writer.date.proleptic";

/// 15 October 1582, in days since 1970.
const FIRST_GREGORIAN_DAY: i64 = -141_427;

/// Before 1900, Spark's legacy times also have other offsets from UTC than the zones' real ones.
const FIRST_DAY_OF_1900: i64 = -25_567;

/// The calendar in which a leaf's values are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Calendar {
    Gregorian,
    /// The legacy calendar, for dates and for times that were written in UTC.
    Legacy,
    /// The legacy calendar, for times that were written in another zone or in an unknown one.
    LegacyInZone,
}

impl Calendar {
    /// Returns the day that has the same date in Arrow's calendar, unless only Spark can tell it.
    pub(super) fn rebase(self, day: i64) -> Option<i64> {
        /// 1 March of the Julian year 0. Years are counted from March, so that leap days come last.
        const FIRST_JULIAN_DAY: i64 = -719_470;
        match self {
            Self::LegacyInZone if day < FIRST_DAY_OF_1900 => None,
            Self::Legacy if day < FIRST_GREGORIAN_DAY => {
                let year = (4 * (day - FIRST_JULIAN_DAY) + 3).div_euclid(4 * 365 + 1);
                Some(day + 2 - year.div_euclid(100) + year.div_euclid(400))
            }
            _ => Some(day),
        }
    }
}

/// The calendars of a file's dates, of its instants and of its INT96 times.
#[derive(Clone, Copy)]
pub(super) struct Calendars {
    pub(super) dates: Calendar,
    pub(super) instants: Calendar,
    pub(super) int96: Calendar,
}

impl Calendars {
    pub(super) fn of(footer: &Footer) -> Self {
        let value_of = |key: &str| footer.value_of(&format!("{KEY_PREFIX}{key}"));
        let writer = footer.metadata.file_metadata().created_by().unwrap_or_default();
        let version = match value_of("version") {
            Some(version) => major_and_minor(version),
            // Early versions did not name themselves, and stored only their schema.
            None if writer.starts_with("parquet-mr") => {
                value_of("sql.parquet.row.metadata").map(|_| (2, 0))
            }
            None => None,
        };
        let is_before = |first: (u32, u32)| version.is_some_and(|version| version < first);
        let has_legacy_dates = is_before((3, 0)) || value_of("legacyDateTime").is_some();
        let has_legacy_int96 = is_before((3, 1)) || value_of("legacyINT96").is_some();

        let of_times = match value_of("timeZone") {
            Some("UTC" | "Etc/UTC" | "GMT" | "Z" | "+00:00") => Calendar::Legacy,
            _ => Calendar::LegacyInZone,
        };
        let choose = |is_legacy, legacy| if is_legacy { legacy } else { Calendar::Gregorian };
        Self {
            dates: choose(
                has_legacy_dates || footer.value_of(HIVE_KEY) == Some("false"),
                Calendar::Legacy,
            ),
            instants: choose(has_legacy_dates, of_times),
            int96: choose(has_legacy_int96, of_times),
        }
    }

    /// Returns whether a metadata key must be dropped. The values are rebased as they load, and a
    /// copy that kept such a key would be rebased again.
    pub(super) fn is_stale(self, key: &str) -> bool {
        let has_legacy = [self.dates, self.int96] != [Calendar::Gregorian; 2];
        has_legacy && (key.starts_with(KEY_PREFIX) || key == HIVE_KEY)
    }
}

fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}
