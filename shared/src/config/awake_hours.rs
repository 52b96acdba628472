//! These are the hours of the week in which a service does not sleep, on the clock of one time zone.

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};

const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const MINUTES_PER_DAY: u16 = 24 * 60;

#[derive(Clone, Debug, PartialEq)]
pub struct AwakeHours {
    pub(super) windows: Vec<Window>,
    pub(super) zone: TimeZone,
}

/// A window opens on some days of the week, and may close on the day after.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Window {
    /// Monday comes first.
    days: [bool; 7],
    /// Both count minutes on the clock from the midnight before the window opens.
    opens: u16,
    closes: u16,
}

impl AwakeHours {
    /// Says whether a moment is within the hours, and when that may next change.
    pub fn at(&self, moment: Timestamp) -> (bool, Option<Timestamp>) {
        let today = self.zone.to_datetime(moment).date();
        let dates = (-1..=7).filter_map(|offset: i32| today.checked_add(offset.days()).ok());
        let spans: Vec<(Timestamp, Timestamp)> = dates
            .flat_map(|date| {
                self.windows.iter().filter_map(move |window| window.on(date, &self.zone))
            })
            .collect();
        let is_within = spans.iter().any(|(opens, closes)| (*opens..*closes).contains(&moment));
        let edges = spans.into_iter().flat_map(|(opens, closes)| [opens, closes]);
        (is_within, edges.filter(|edge| *edge > moment).min())
    }
}

impl Window {
    /// Takes days, times, or days and then times.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.replace(['\u{2013}', '\u{2014}'], "-").to_lowercase();
        let (days, times) = text.split_at(text.find(char::is_numeric).unwrap_or(text.len()));
        let (days, times) = (days.trim(), times.trim());
        let window = || {
            let (opens, closes) =
                if times.is_empty() { (0, MINUTES_PER_DAY) } else { parse_times(times)? };
            let days =
                if days.is_empty() && !times.is_empty() { [true; 7] } else { parse_days(days)? };
            Some(Self { days, opens, closes })
        };
        window().ok_or(
            "write days and times, such as \"Mon-Fri 08:00-18:00\", \"Sat,Sun\" or \"22:00-06:00\"",
        )
    }

    /// A time that the clocks skip is taken as that much later. Where they repeat one, the window is the longer of
    /// the two that could be meant.
    fn on(&self, date: Date, zone: &TimeZone) -> Option<(Timestamp, Timestamp)> {
        let on_clock = |minutes: u16| {
            let time = date
                .to_datetime(Time::midnight())
                .checked_add(SignedDuration::from_mins(minutes.into()));
            Some(zone.to_ambiguous_timestamp(time.ok()?))
        };
        let weekday = usize::from(date.weekday().to_monday_zero_offset().unsigned_abs());
        if !self.days[weekday] {
            return None;
        }
        on_clock(self.opens)?.compatible().ok().zip(on_clock(self.closes)?.later().ok())
    }
}

pub(super) fn time_zone(name: &str) -> Result<TimeZone, &'static str> {
    let zone = TimeZone::get(name).ok().filter(|zone| !zone.is_unknown());
    zone.ok_or("use a name from the time zone database, such as \"Europe/Berlin\" or \"UTC\"")
}

fn parse_days(text: &str) -> Option<[bool; 7]> {
    let number_of = |name: &str| {
        let name = name.trim();
        DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(name))
    };
    let mut days = [false; 7];
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (number_of(first)?, number_of(last)?);
        for offset in 0..=(last + 7 - first) % 7 {
            days[(first + offset) % 7] = true;
        }
    }
    Some(days)
}

fn parse_times(text: &str) -> Option<(u16, u16)> {
    let minutes_of = |time: &str| {
        let (hours, minutes) =
            time.trim().split_once(':').filter(|(_, minutes)| minutes.len() == 2)?;
        let (hours, minutes): (u8, u8) = (hours.parse().ok()?, minutes.parse().ok()?);
        let total = u16::from(hours) * 60 + u16::from(minutes);
        (minutes < 60 && total <= MINUTES_PER_DAY).then_some(total)
    };
    let (opens, closes) = text.split_once('-')?;
    let (opens, closes) = (minutes_of(opens)?, minutes_of(closes)?);
    let is_next_day = closes <= opens;
    (opens < MINUTES_PER_DAY).then_some((opens, closes + u16::from(is_next_day) * MINUTES_PER_DAY))
}
