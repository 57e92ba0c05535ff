//! Seeded histories of outages, restarts, skewed clocks, holds, new labels and edits in mid-rollout.

use std::time::Duration;

use rand::{RngExt as _, SeedableRng as _, rngs::StdRng};

use super::{
    oracle::{Oracle, Truth},
    world::{World, pace},
};
use crate::api::agent_policy::phase;

const QUICK_SHARE: u64 = 300;
const STAGES: usize = 2;
const PINNED_IMAGE: u32 = 999;

struct History {
    random: StdRng,
    world: World,
    /// Every image is good and no site is switched off, so nothing may fail.
    is_harmless: bool,
    images: Vec<u32>,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let mut truth = || Truth {
            stage: random.random_range(0..=STAGES),
            has_window: random.random_bool(0.3),
            has_checked_in_with_it: true,
            ran_well_with: [0].into(),
            ..Truth::default()
        };
        let truths = (0..12).map(|_| truth()).collect();
        let mut pace = pace(random.random_range(1..=4), random.random_range(0..=2), STAGES);
        (pace.soak, pace.rolls_back) = (Duration::from_secs(random.random_range(0..=1) * 30), random.random());
        Self { is_harmless: random.random_bool(0.25), random, world: World::new(truths, pace), images: vec![0] }
    }

    fn set_image(&mut self, image: u32) {
        self.images.push(image);
        let unpinned: Vec<usize> = (0..12).filter(|index| self.world.truths[*index].wanted != PINNED_IMAGE).collect();
        unpinned.into_iter().for_each(|index| self.world.edit(index, image));
    }

    fn disturb(&mut self) {
        let (index, fresh) = (self.random.random_range(0..12), self.images.len() as u32);
        let (world, wanted) = (&mut self.world, self.images[self.images.len() - 1]);
        match self.random.random_range(0..150) {
            0..8 if world.is_away => world.set_away(false),
            0..3 => world.set_away(true),
            // Nobody can edit anything while the management cluster is away.
            _ if world.is_away => {}
            8..11 => world.restart_operator(),
            11..15 => world.agents[index].clock_error = self.random.random_range(-86_400..86_400),
            15..19 => world.truths[index].is_held ^= self.random.random_bool(0.4) || world.truths[index].is_held,
            19..22 if !self.is_harmless => {
                world.agents[index].is_off ^= self.random.random_bool(0.4) || world.agents[index].is_off
            }
            22..24 => {
                world.truths[index].stage =
                    (world.truths[index].stage + self.random.random_range(1..=STAGES)) % (STAGES + 1);
                world.truths[index].edited_at = world.now;
                world.edit(index, world.truths[index].wanted);
            }
            24 => (index..12).step_by(2).for_each(|index| world.edit(index, PINNED_IMAGE)),
            25 => (0..12)
                .filter(|index| world.truths[*index].wanted == PINNED_IMAGE)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|index| world.edit(index, wanted)),
            26 => {
                world.revision += 1;
                if world.pace.rolls_back {
                    world.oracle.allow_another_try();
                }
            }
            27 => self.set_image(fresh),
            28 => self.set_image(self.images.iter().rev().skip(1).copied().find(|image| *image < 1000).unwrap_or(0)),
            29..31 if !self.is_harmless => self.set_image(1000 + fresh),
            _ => {}
        }
    }

    /// Reconciles come late and in any order.
    fn tick(&mut self) -> Result<(), String> {
        self.world.run_agents();
        for _ in 0..if self.world.is_away { 0 } else { 2 } {
            for index in 0..12 {
                if self.random.random_bool(0.7) {
                    self.world.reconcile(index)?;
                }
            }
            self.world.decide();
            let status = &self.world.status;
            let total = |counts: crate::api::agent_policy::Counts| counts.named().iter().map(|(_, it)| it).sum::<i32>();
            if [total(status.counts), status.stages.iter().map(|stage| total(stage.counts)).sum()] != [12, 12] {
                return Err(format!("the counts do not add up: {status:?}"));
            }
            if self.is_harmless && status.counts.failed > 0 {
                return Err(format!("at {}, a good change has failed: {status:?}", self.world.now));
            }
        }
        Ok(())
    }

    fn run(mut self) -> Result<bool, String> {
        let first = if self.is_harmless || self.random.random() { 1 } else { self.random.random_range(1998..2000) };
        self.set_image(first);
        let mut has_failed = false;
        for _ in 0..200 {
            self.tick()?;
            self.disturb();
            has_failed |= self.world.status.has_failed();
        }
        self.world.set_away(false);
        self.world.truths.iter_mut().for_each(|truth| truth.is_held = false);
        self.world.agents.iter_mut().for_each(|agent| agent.is_off = false);
        if !self.is_harmless {
            // What was lost while sites were off runs its course. Then comes a good image.
            (0..30).try_for_each(|_| self.tick())?;
            self.world.revision += 1;
            self.world.oracle.allow_another_try();
            self.set_image(900);
        }
        for _ in 0..1500 {
            self.tick()?;
            let status = &self.world.status;
            if Oracle::is_finished(&self.world.truths) && status.phase == phase::COMPLETE && status.counts.updated == 12
            {
                return Ok(has_failed);
            }
        }
        Err(format!("a good change has not finished: {:#?}", self.world.status))
    }
}

/// `ROLLOUT_HISTORIES` asks for more, and `FIRST_SEED` for others.
#[test]
fn a_bad_change_is_bounded_no_restart_is_early_and_a_good_change_finishes() {
    let number = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let (first, count) = (number("FIRST_SEED", 0), number("ROLLOUT_HISTORIES", QUICK_SHARE));
    let results: Vec<_> =
        (first..first + count).map(|seed| History::new(seed).run().map_err(|fault| (seed, fault))).collect();
    let faults: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    let heads: Vec<_> = faults.iter().take(20).map(|(seed, fault)| (seed, fault.lines().next())).collect();
    assert!(faults.is_empty(), "{} of {count} histories fail: {heads:#?}\n{}", faults.len(), faults[0].1);
    let with_failures = results.iter().filter(|result| **result == Ok(true)).count() as u64;
    println!("{with_failures} of {count} histories used up the failure budget");
    assert!(with_failures > count / 5, "too few histories test the budget: {with_failures}");
}
