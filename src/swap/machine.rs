//! The next step of a swap, from what the management cluster shows.
//!
//! No step ends by a deadline alone. A site can be offline for months, with the new credential on its disk or not,
//! so both credentials and the way back stay valid until the agent has shown which one it has.

use jiff::Timestamp;

use crate::api::swap::{Ending, Purpose, Step, Swap};

/// How far one of our Bundles has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Shipment {
    #[default]
    Absent,
    Sent,
    Applied,
}

/// The new credential.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Issued {
    #[default]
    Absent,
    Preparing,
    Ready,
    /// The agent has used it, and has checked in since.
    InUse,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Facts {
    pub route_test: Shipment,
    /// A request has come in on the new route. Another management cluster must also have all workloads.
    pub route_works: bool,
    /// The agent has checked in on the old route after the test's time was up.
    pub is_route_test_over: bool,
    pub is_silent: bool,
    pub has_way_back: bool,
    pub issued: Issued,
    pub credential: Shipment,
    /// The agent uses neither the old nor the issued credential, but one that it has registered for.
    pub has_registered_again: bool,
    /// The Cluster records its end.
    pub has_ended: bool,
    /// The step takes far longer than it should.
    pub is_overdue: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ongoing {
    pub id: String,
    pub swap: Swap,
    pub facts: Facts,
}

impl Ongoing {
    /// The credential is on the site, and the agent has not started with it.
    pub fn owes_restart(&self) -> bool {
        let Self { swap, facts, .. } = self;
        let may_go = swap.purpose != Purpose::Departure || facts.route_works;
        swap.step == Step::Restarting && facts.issued != Issued::InUse && !facts.has_ended && may_go
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Stores this record of the swap.
    Advance(Swap),
    TestRoute,
    Issue,
    Ship,
    /// Stores the ending on the Cluster.
    End(Ending),
    CleanUp,
}

/// `None` while it waits. `has_restarted` tells that a pod from the swap's own restart has checked in.
pub fn next(
    Ongoing { swap, facts, .. }: &Ongoing,
    is_wanted: bool,
    has_restarted: bool,
    now: Timestamp,
) -> Option<Action> {
    let enter = |step| Some(Action::Advance(Swap { step, since: now, tried_at: None, ..swap.clone() }));
    let is_being_tried = facts.route_test == Shipment::Applied && !facts.is_silent;
    match swap.step {
        _ if facts.has_ended => Some(Action::CleanUp),
        Step::TestingRoute | Step::Issuing if !is_wanted => Some(Action::End(Ending::Cancelled)),

        Step::TestingRoute if facts.route_works => enter(Step::Issuing),
        Step::TestingRoute if facts.route_test == Shipment::Absent => Some(Action::TestRoute),
        // A site that is cut off says nothing about the route, so the test's time starts over.
        Step::TestingRoute if is_being_tried != swap.tried_at.is_some() => {
            Some(Action::Advance(Swap { tried_at: is_being_tried.then_some(now), ..swap.clone() }))
        }
        Step::TestingRoute => facts.is_route_test_over.then_some(Action::End(Ending::RouteFailed)),

        Step::Issuing if facts.issued == Issued::Absent => Some(Action::Issue),
        Step::Issuing if facts.issued == Issued::Preparing || !facts.has_way_back => None,
        Step::Issuing => enter(Step::Shipping),

        _ if facts.issued == Issued::InUse => Some(Action::End(Ending::Arrived)),
        Step::Shipping => match (facts.credential, facts.issued) {
            (Shipment::Applied, _) => enter(Step::Restarting),
            (Shipment::Absent, Issued::Absent) => Some(Action::Issue),
            (Shipment::Absent, Issued::Ready) if facts.has_way_back => Some(Action::Ship),
            _ => None,
        },
        // An agent that restarts in the middle of Helm's work can fall back, and then write the failed credential
        // again. Only a start after that work has tested what is on the site's disk.
        Step::Restarting => (facts.has_registered_again && has_restarted).then_some(Action::End(Ending::FellBack)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};
    use strum::IntoEnumIterator as _;

    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn at(step: Step, facts: Facts) -> Ongoing {
        let (url, ca, tried_at) = Default::default();
        let swap = Swap { purpose: Purpose::Move, generation: 0, to: "t".into(), url, ca, step, since: NOW, tried_at };
        Ongoing { id: "id".into(), swap, facts }
    }

    fn any_swap() -> impl Strategy<Value = Ongoing> {
        let shipment = || select(vec![Shipment::Absent, Shipment::Sent, Shipment::Applied]);
        let issued = select(vec![Issued::Absent, Issued::Preparing, Issued::Ready, Issued::InUse]);
        let parts = (select(Step::iter().collect::<Vec<_>>()), shipment(), shipment(), issued, any::<[bool; 8]>());
        parts.prop_map(|(step, route_test, credential, issued, flags)| {
            let [
                route_works,
                is_route_test_over,
                is_silent,
                has_way_back,
                has_registered_again,
                has_ended,
                is_overdue,
                _,
            ] = flags;
            let facts = Facts {
                route_test,
                route_works,
                is_route_test_over,
                is_silent,
                has_way_back,
                issued,
                credential,
                has_registered_again,
                has_ended,
                is_overdue,
            };
            let mut ongoing = at(step, facts);
            ongoing.swap.tried_at = flags[7].then_some(NOW);
            ongoing
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(4000))]

        #[test]
        fn no_step_can_strand_a_site(ongoing in any_swap(), is_wanted: bool, has_restarted: bool) {
            let Ongoing { swap: Swap { step, .. }, facts, .. } = ongoing;
            match next(&ongoing, is_wanted, has_restarted, NOW) {
                Some(Action::CleanUp) => assert!(facts.has_ended),
                Some(Action::Ship) => assert!(step == Step::Shipping && facts.has_way_back),
                Some(Action::End(Ending::Arrived)) => assert_eq!(facts.issued, Issued::InUse),
                Some(Action::End(Ending::FellBack)) => assert!(facts.has_registered_again && has_restarted),
                Some(Action::End(_)) => assert!(step < Step::Shipping),
                Some(Action::Advance(new)) => {
                    assert!(new.step >= step);
                    assert!(step != Step::TestingRoute || new.step == step || facts.route_works);
                    assert!(new.step != Step::Restarting || facts.credential == Shipment::Applied);
                }
                Some(Action::TestRoute | Action::Issue) | None => {}
            }
        }
    }

    #[test]
    fn a_route_fails_only_while_the_agent_is_in_touch() {
        let facts = Facts { route_test: Shipment::Applied, is_route_test_over: true, ..Facts::default() };
        let mut ongoing = at(Step::TestingRoute, facts);
        ongoing.swap.tried_at = Some(NOW);
        assert_eq!(next(&ongoing, true, false, NOW), Some(Action::End(Ending::RouteFailed)));
        ongoing.facts.is_silent = true;
        assert_eq!(next(&ongoing, true, false, NOW), Some(Action::Advance(at(Step::TestingRoute, facts).swap)));
    }
}
