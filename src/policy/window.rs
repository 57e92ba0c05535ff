//! The times at which restarts may begin.

use std::time::Duration;

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use jiff::Timestamp;
// The cron parser needs a later jiff than Kubernetes's types do. It has the time zones built in.
use jiff1::{ZonedDateTime, tz::TimeZone};

use crate::{api::agent_policy::WindowSpec, fleet::duration::GoDuration, time};

#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    schedule: Cron,
    duration: Duration,
    zone: TimeZone,
}

/// How a list of windows stands at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opening {
    /// The list is empty.
    #[default]
    Always,
    Open {
        until: Timestamp,
    },
    Closed {
        until: Timestamp,
    },
}

impl Window {
    /// A fault begins with the name of its field.
    pub fn parse(spec: WindowSpec) -> Result<Self, &'static str> {
        // With this rule, a time that daylight saving skips or repeats opens the window exactly once.
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).sloppy_ranges(true);
        let schedule = parser.seconds(Seconds::Disallowed).year(Year::Disallowed).build().parse(&spec.schedule);
        let zone = spec.time_zone.as_deref().map_or(Ok(TimeZone::UTC), |name| TimeZone::get(name.trim()));
        let window = Self {
            schedule: schedule
                .map_err(|_| "schedule is not a valid cron schedule of five fields, such as \"0 2 * * *\"")?,
            duration: (spec.duration.parse().ok().and_then(GoDuration::positive))
                .ok_or("duration is not a positive duration such as 2h")?,
            zone: zone.ok().filter(|zone| !zone.is_unknown()).ok_or("timeZone is not a name such as Europe/Berlin")?,
        };
        window.next_start(Timestamp::UNIX_EPOCH).map(|_| window).ok_or("schedule names a day that never comes")
    }

    fn start(
        &self,
        now: Timestamp,
        find: impl Fn(&Cron, &ZonedDateTime) -> Option<ZonedDateTime>,
    ) -> Option<Timestamp> {
        let local = jiff1::Timestamp::from_second(now.as_second()).ok()?.to_zoned_datetime(self.zone.clone());
        Timestamp::from_second(find(&self.schedule, &local)?.timestamp().as_second()).ok()
    }

    fn next_start(&self, now: Timestamp) -> Option<Timestamp> {
        self.start(now, |schedule, local| schedule.find_next_occurrence(local, false).ok())
    }

    /// When it closes, if it is open.
    fn end(&self, now: Timestamp) -> Option<Timestamp> {
        let start = self.start(now, |schedule, local| schedule.find_previous_occurrence(local, true).ok())?;
        Some(time::after(start, self.duration)).filter(|end| *end > now)
    }
}

pub fn next_start(windows: &[Window], now: Timestamp) -> Option<Timestamp> {
    windows.iter().filter_map(|window| window.next_start(now)).min()
}

impl Opening {
    pub fn of(windows: &[Window], now: Timestamp) -> Self {
        match windows.iter().filter_map(|window| window.end(now)).max() {
            _ if windows.is_empty() => Self::Always,
            Some(until) => Self::Open { until },
            None => Self::Closed { until: next_start(windows, now).unwrap_or(Timestamp::MAX) },
        }
    }

    /// When it may stand otherwise.
    pub fn until(self) -> Option<Timestamp> {
        if let Self::Open { until } | Self::Closed { until } = self { Some(until) } else { None }
    }

    pub fn closed_until(self) -> Option<Timestamp> {
        if let Self::Closed { until } = self { Some(until) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(schedule: &str, duration: &str, zone: &str) -> Result<Window, &'static str> {
        Window::parse(WindowSpec { schedule: schedule.into(), duration: duration.into(), time_zone: Some(zone.into()) })
    }

    /// The spans in which it is open, in UTC, found by asking once a minute for a day.
    fn openings(schedule: &str, zone: &str, from: &str) -> Vec<String> {
        let (windows, from) = ([parse(schedule, "2h", zone).unwrap()], from.parse::<Timestamp>().unwrap());
        let (mut spans, mut last) = (Vec::new(), Opening::Always);
        for now in (0..24 * 60).map(|minute| from + Duration::from_mins(minute)) {
            let opening = Opening::of(&windows, now);
            assert!(opening == last || last.until().is_none_or(|until| until == now), "{last:?} ended at {now}");
            if let (Opening::Open { until }, true) = (opening, opening != last) {
                spans.push(format!("{}-{}", now.strftime("%H:%M"), until.strftime("%H:%M")));
            }
            last = opening;
        }
        spans
    }

    #[test]
    fn a_night_window_opens_once_and_lasts_its_time_when_the_clocks_change() {
        for (schedule, zone, from, expected) in [
            ("30 2 * * *", "Europe/Berlin", "2027-01-10T12:00Z", "01:30-03:30"),
            ("30 2 * * *", "Europe/Berlin", "2027-07-10T12:00Z", "00:30-02:30"),
            // 02:30 is skipped, and then comes twice.
            ("30 2 * * *", "Europe/Berlin", "2027-03-27T12:00Z", "01:00-03:00"),
            ("30 2 * * *", "Europe/Berlin", "2027-10-30T12:00Z", "00:30-02:30"),
            ("0 1 * * SUN", "America/New_York", "2027-03-13T12:00Z", "06:00-08:00"),
            ("0 1 * * 0", "America/New_York", "2027-11-06T12:00Z", "05:00-07:00"),
            ("0 23 * * 1-5", "Asia/Kolkata", "2027-01-08T12:00Z", "17:30-19:30"),
        ] {
            assert_eq!(openings(schedule, zone, from), [expected], "{schedule} in {zone} from {from}");
        }
    }

    #[test]
    fn a_fault_names_its_field() {
        for (schedule, duration, zone, field) in [
            ("0 0 2 * * *", "2h", "UTC", "schedule is not"),
            ("nightly", "2h", "UTC", "schedule is not"),
            ("0 2 30 2 *", "2h", "UTC", "schedule names a day"),
            ("0 2 * * *", "0", "UTC", "duration"),
            ("0 2 * * *", "2h", "Europe/Berlim", "timeZone"),
            ("0 2 * * *", "2h", "Etc/Unknown", "timeZone"),
        ] {
            assert!(parse(schedule, duration, zone).unwrap_err().starts_with(field), "{schedule} {duration} {zone}");
        }
    }
}
