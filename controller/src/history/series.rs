//! This is a service's last half hour, in steps. Only those in which something happened take room.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::Series;

const STEP_SECONDS: u32 = 10;
const STEPS: u32 = 180;

#[derive(Default, Serialize, Deserialize)]
pub struct Buckets(VecDeque<Bucket>);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Bucket {
    /// Steps are numbered from the beginning of 1970.
    number: u32,
    requests: u32,
    most_instances: u32,
    /// These two are as the bucket ended, and hold until the next.
    instances: u32,
    ceiling: u32,
}

impl Buckets {
    pub fn count_requests(&mut self, count: u32, now: Timestamp) {
        self.change(now, |bucket| bucket.requests = bucket.requests.saturating_add(count));
    }

    /// Says whether the size is a new one.
    pub fn set_size(&mut self, instances: u32, ceiling: u32, now: Timestamp) -> bool {
        let is_new =
            self.0.back().is_none_or(|last| (last.instances, last.ceiling) != (instances, ceiling));
        if is_new {
            self.change(now, |bucket| {
                let most_instances = bucket.most_instances.max(instances);
                *bucket = Bucket { instances, ceiling, most_instances, ..*bucket }
            });
        }
        is_new
    }

    pub fn series(&self, now: Timestamp) -> Series {
        let mut series = Series { step_seconds: STEP_SECONDS, ..Series::default() };
        for ago in (0..STEPS).rev() {
            let bucket =
                number(now).checked_sub(ago).map(|earlier| self.at(earlier)).unwrap_or_default();
            series.requests.push(bucket.requests);
            series.instances.push(bucket.most_instances);
            series.ceiling.push(bucket.ceiling);
        }
        series
    }

    fn at(&self, number: u32) -> Bucket {
        match self
            .0
            .partition_point(|bucket| bucket.number <= number)
            .checked_sub(1)
            .map(|index| self.0[index])
        {
            Some(bucket) if bucket.number == number => bucket,
            Some(earlier) => {
                Bucket { number, requests: 0, most_instances: earlier.instances, ..earlier }
            }
            None => Bucket { number, ..Bucket::default() },
        }
    }

    fn change(&mut self, now: Timestamp, change: impl FnOnce(&mut Bucket)) {
        let mut bucket = self.at(number(now));
        change(&mut bucket);
        // There are later ones if the clock has been set back.
        self.0.truncate(self.0.partition_point(|earlier| earlier.number < bucket.number));
        self.0.push_back(bucket);
        // The last one before the window says how that begins.
        while self.0.get(1).is_some_and(|second| bucket.number.abs_diff(second.number) >= STEPS) {
            self.0.pop_front();
        }
    }
}

fn number(time: Timestamp) -> u32 {
    (time.as_second() / i64::from(STEP_SECONDS)) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_holds_through_quiet_steps_a_brief_peak_shows_and_old_steps_go() {
        let mut buckets = Buckets::default();
        let at = |second| Timestamp::from_second(second).unwrap();
        buckets.set_size(1, 5, at(0));
        buckets.set_size(3, 5, at(21));
        buckets.set_size(2, 4, at(22));
        buckets.count_requests(7, at(23));
        let series = buckets.series(at(45));
        assert_eq!(series.instances[174..], [0, 1, 1, 3, 2, 2]);
        assert_eq!(
            (&series.requests[177..], &series.ceiling[176..]),
            (&[7, 0, 0][..], &[5, 4, 4, 4][..])
        );

        for second in 100..100_000 {
            buckets.count_requests(1, at(second));
        }
        assert!(buckets.0.len() <= STEPS as usize + 1);
        assert_eq!(buckets.series(at(200_000)).instances, [2; 180]);
    }
}
