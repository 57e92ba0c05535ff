//! The promises of a rollout, checked on what happens to the agents. It imports nothing from the product.

use std::collections::{BTreeMap, BTreeSet};

/// Night windows are the first 240 seconds of every 600.
pub const WINDOW: (i64, i64) = (600, 240);

/// What is true of an agent, whatever the operator believes.
#[derive(Clone, Debug, Default)]
pub struct Truth {
    pub stage: usize,
    pub has_window: bool,
    pub is_held: bool,
    pub wanted: u32,
    /// When its labels or its wanted image last changed.
    pub edited_at: i64,
    pub given: u32,
    pub has_checked_in_with_it: bool,
    pub ran_well_with: BTreeSet<u32>,
}

pub fn is_bad(image: u32) -> bool {
    image >= 1000
}

#[derive(Default)]
pub struct Oracle {
    pub max_concurrent: usize,
    pub failure_budget: usize,
    pub rolls_back: bool,
    /// Who got each bad image, and whether that was before a correction.
    victims: BTreeMap<u32, BTreeMap<usize, bool>>,
}

impl Oracle {
    /// After a rollback, an edit of the policy asks for another try.
    pub fn allow_another_try(&mut self) {
        self.victims.clear();
    }

    /// An agent that is to have another image is no part of the last one's rollout any more. Correcting a victim's
    /// image asks for another try as well, in which the other victims count until they are rolled back.
    pub fn note_new_image(&mut self, index: usize) {
        for victims in self.victims.values_mut() {
            if victims.remove(&index).is_some() && self.rolls_back {
                victims.values_mut().for_each(|is_of_an_earlier_try| *is_of_an_earlier_try = true);
            }
        }
    }

    /// Called before agent `index` is restarted with `image`.
    pub fn check_restart(&mut self, agents: &[Truth], index: usize, image: u32, now: i64) -> Result<(), String> {
        let agent = &agents[index];
        let fail = |what: &str| Err(format!("at {now}, agent {index} got image {image} {what}: {agents:#?}"));
        if image != agent.wanted && !agent.ran_well_with.contains(&image) {
            return fail("that it neither should have nor ever ran well with");
        }
        if is_bad(image) {
            let victims = self.victims.entry(image).or_default();
            victims.retain(|victim, is_of_an_earlier_try| !*is_of_an_earlier_try || agents[*victim].given == image);
            victims.insert(index, false);
            if victims.len() > self.max_concurrent + self.failure_budget {
                return fail("as one too many");
            }
        }
        if !agent.has_checked_in_with_it {
            return Ok(());
        }
        if agent.is_held || (agent.has_window && now % WINDOW.0 >= WINDOW.1) {
            return fail("while it was held, or outside its window");
        }
        let is_through = |it: &Truth| it.given == it.wanted && (it.has_checked_in_with_it || self.failure_budget > 0);
        // A label that comes later cannot take back a turn.
        let mut earlier = agents.iter().filter(|it| it.stage < agent.stage && it.edited_at <= agent.edited_at);
        if image == agent.wanted && !earlier.all(is_through) {
            return fail("ahead of its stage");
        }
        Ok(())
    }

    pub fn is_finished(agents: &[Truth]) -> bool {
        agents.iter().all(|agent| agent.given == agent.wanted && agent.has_checked_in_with_it)
    }
}
