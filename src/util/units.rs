//! Counts, rates, sizes and durations as people write them, in flags, TOML and JSON alike.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const DAY_SECONDS: u64 = 86_400;

/// A whole number above zero: `100000000`, `100_000_000`, `1e8` or `100M`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Count(pub u64);

/// A probability strictly between 0 and 1: `0.01` or `1%`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Rate(pub f64);

/// A number of bytes: `50MB`, `48MiB` or `1000`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Size(pub u64);

/// A length of time from 1 ms to 100 years, with its unit: `30s` or `7d`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span(pub Duration);

impl Span {
    /// The shortest and the longest.
    pub const RANGE: RangeInclusive<Duration> =
        Duration::from_millis(1)..=Duration::from_secs(36_525 * DAY_SECONDS);
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.trim().replace('_', "");
        if plain.ends_with(".000") {
            return Err(format!(
                "{text:?} could have a decimal point or a thousands mark: leave the `.` out"
            ));
        }
        match parse_whole(&suffix_to_exponent(plain)) {
            Some(count) if count > 0 => Ok(Self(count)),
            _ => Err(format!(
                "{text:?} is not a whole number above zero, such as 100000, 1e8 or 100M"
            )),
        }
    }
}

/// Rewrites `1.1M` as `1.1e6`, so that it is parsed exactly instead of multiplied.
fn suffix_to_exponent(mut number: String) -> String {
    let exponent = match number.chars().next_back() {
        Some('k' | 'K') => "e3",
        Some('M') => "e6",
        Some('B' | 'G') => "e9",
        Some('T') => "e12",
        _ => return number,
    };
    number.pop();
    number + exponent
}

/// Reads a whole number, in digits or in scientific notation. A negative one reads as zero.
fn parse_whole(number: &str) -> Option<u64> {
    if let Ok(exact) = number.parse() {
        return Some(exact);
    }
    let value: f64 = number.parse().ok()?;
    if value.fract() == 0.0 && value < u64::MAX as f64 {
        Some(value as u64)
    } else {
        None
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rate = match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().map(|p: f64| p / 100.0),
            None => text.trim().parse(),
        };
        match rate {
            Ok(rate) if rate > 0.0 && rate < 1.0 => Ok(Self(rate)),
            _ => Err(format!(
                "{text:?} is not a rate above 0 and below 1, such as 0.01 or 1%"
            )),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().replace('_', "").parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(Self(size.as_u64())),
            Err(_) => Err(format!("{text:?} is not a size, such as 50MB or 48MiB")),
        }
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('M') {
            return Err(format!(
                "{text:?} could mean minutes or months: write `m` for minutes, or the time in days"
            ));
        }
        match humantime::parse_duration(text.trim()) {
            Ok(span) if Self::RANGE.contains(&span) => Ok(Self(span)),
            _ => Err(format!(
                "{text:?} is not a time from 1ms to 100years with its unit, such as \"30s\" or \"7d\""
            )),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bytesize::ByteSize(self.0).fmt(f)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // humantime's months and years are not whole days, so it would garble "90d".
        let days = self.0.as_secs() / DAY_SECONDS;
        if days < 30 {
            return humantime::format_duration(self.0).fmt(f);
        }
        write!(f, "{days}days")?;
        match self.0 - Duration::from_secs(days * DAY_SECONDS) {
            Duration::ZERO => Ok(()),
            rest => write!(f, " {}", humantime::format_duration(rest)),
        }
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Reads a number or a string as text, so that both go through one parser.
struct AsText;

impl de::Visitor<'_> for AsText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a string")
    }

    fn visit_str<E>(self, value: &str) -> Result<String, E> {
        Ok(value.to_owned())
    }

    fn visit_u64<E>(self, value: u64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_i64<E>(self, value: i64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_f64<E>(self, value: f64) -> Result<String, E> {
        Ok(value.to_string())
    }
}

macro_rules! deserialize_as_text {
    ($($unit:ty),*) => {$(
        impl<'de> Deserialize<'de> for $unit {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(AsText)?.parse().map_err(de::Error::custom)
            }
        }
    )*};
}

deserialize_as_text!(Count, Rate, Size, Span);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_read_in_every_spelling() {
        for text in [
            "100000000",
            "100_000_000",
            "1e8",
            "100M",
            "0.1B",
            " 100000k ",
        ] {
            assert_eq!(text.parse(), Ok(Count(100_000_000)), "{text}");
        }
        assert_eq!("1.1M".parse(), Ok(Count(1_100_000)));
    }

    #[test]
    fn rates_sizes_and_spans_are_read() {
        assert_eq!("1%".parse(), Ok(Rate(0.01)));
        assert_eq!("50MB".parse(), Ok(Size(50_000_000)));
        assert_eq!("48MiB".parse(), Ok(Size(48 << 20)));
        assert_eq!("7d".parse(), Ok(Span(Duration::from_secs(604_800))));
        assert_eq!(serde_json::from_str::<Count>("1e8").unwrap().0, 100_000_000);
    }

    #[test]
    fn a_span_is_shown_in_days_and_reads_back() {
        for text in ["90days", "365days 1h", "30days 23h", "1day", "1m 30s"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn senseless_values_are_refused() {
        for text in ["0", "-1", "1.5", "1e30", "nan", "inf", "", "M", "100.000"] {
            assert!(text.parse::<Count>().is_err(), "{text}");
        }
        for text in ["0", "1", "3", "-1", "100%", "nan"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
        for text in ["0s", "30", "1000years", "5M"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
        assert!("-5MB".parse::<Size>().is_err());
    }
}
