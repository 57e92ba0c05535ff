//! A fleet in memory. The agents and the stored objects are modelled; check-ins, absences, windows, the gate, the
//! positions and the decisions are the product's.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::{from_value, json};

use super::oracle::{Oracle, Truth, WINDOW, is_bad};
use crate::{
    absences::Absences,
    agent::{
        agent_state::{ChangeKind, Hold},
        diff::Diff,
        field::Field,
        gate::gate,
        health::ObservedHealth,
        inputs::{Desired, Inputs, Interim},
        plan::{Outcome, plan},
        previous::is_still_the_way_back,
        snapshot::Snapshot,
        tests::simulation::Input,
    },
    api::{
        Key,
        agent_policy::{RolloutStatus, WindowSpec},
        check_in::CheckIn,
        summary::FleetAgentSummary,
    },
    digest::Digest,
    policy::{
        Pace,
        window::{Opening, Window},
    },
    problem::{Cause, Problem},
    rollout::{Member, Position, Rollout, decide},
};

pub const TICK: i64 = 10;
const CHECK_IN_PERIOD: i64 = 60;

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub struct Agent {
    pub is_off: bool,
    pub clock_error: i64,
    /// An odd bad image cannot be pulled, so the old pod goes on. An even one starts, and never checks in.
    runs: u32,
    started_at: i64,
    next_check_in: i64,
    check_in: CheckIn,
    /// The Bundle's annotation: a change, and the image before it.
    previous: Option<(Digest, u32)>,
    report: FleetAgentSummary,
    inputs: Inputs,
    position: Position,
    is_released: bool,
}

pub struct World {
    pub now: i64,
    pub truths: Vec<Truth>,
    pub agents: Vec<Agent>,
    pub pace: Pace,
    pub revision: u32,
    pub status: RolloutStatus,
    pub is_away: bool,
    pub oracle: Oracle,
    absences: Absences,
    windows: Vec<Window>,
}

fn desired(image: u32) -> Desired {
    let config =
        json!({"agentImage": format!("a:v0.16.{image}"), "agentCheckinInterval": format!("{CHECK_IN_PERIOD}s")});
    Desired::new(Input { config, ..Input::default() }.resolve().unwrap(), Vec::new(), None)
}

fn check_in(now: i64, clock_error: i64) -> CheckIn {
    CheckIn::new(at(now + clock_error), &from_value(json!({"managedFields": [{"time": at(now)}]})).unwrap())
}

impl World {
    pub fn new(truths: Vec<Truth>, pace: Pace) -> Self {
        let agent = |(index, truth): (usize, &Truth)| {
            let (desired, next_check_in) = (desired(truth.given), index as i64 * 7 % CHECK_IN_PERIOD);
            let report = FleetAgentSummary {
                applied_digest: Some(desired.digest),
                shared: Some(desired.change),
                ..Default::default()
            };
            let (sources, pacing, record, position) = Default::default();
            let inputs = Inputs { desired, sources, pacing, heard_at: None, record, interim: None };
            let (is_off, is_released, clock_error, previous) = Default::default();
            let (runs, started_at, check_in) = (truth.given, -100, check_in(0, 0));
            Agent {
                is_off,
                clock_error,
                runs,
                started_at,
                next_check_in,
                check_in,
                previous,
                report,
                inputs,
                position,
                is_released,
            }
        };
        let (schedule, duration) = (format!("*/{} * * * *", WINDOW.0 / 60), format!("{}s", WINDOW.1));
        let mut oracle = Oracle::default();
        (oracle.max_concurrent, oracle.failure_budget) = (pace.max_concurrent as usize, pace.failure_budget as usize);
        oracle.rolls_back = pace.rolls_back;
        Self {
            now: 0,
            agents: truths.iter().enumerate().map(agent).collect(),
            truths,
            pace,
            revision: 0,
            status: RolloutStatus::default(),
            is_away: false,
            oracle,
            absences: Absences::default(),
            windows: vec![Window::parse(WindowSpec { schedule, duration, time_zone: None }).unwrap()],
        }
    }

    /// An edit or a new label, after which the Cluster's position is unknown.
    pub fn edit(&mut self, index: usize, wanted: u32) {
        if self.truths[index].wanted != wanted {
            (self.truths[index].wanted, self.truths[index].edited_at) = (wanted, self.now);
            self.oracle.note_new_image(index);
        }
        self.agents[index].inputs.desired = desired(wanted);
        self.agents[index].position = Position { not_before: Some(at(self.now)), ..Position::default() };
    }

    pub fn restart_operator(&mut self) {
        self.absences = Absences::from_the_start();
        self.absences.end(at(self.now));
        self.agents.iter_mut().for_each(|agent| (agent.position, agent.is_released) = Default::default());
    }

    pub fn set_away(&mut self, is_away: bool) {
        self.is_away = is_away;
        if is_away { self.absences.begin(at(self.now)) } else { self.absences.end(at(self.now)) }
    }

    pub fn run_agents(&mut self) {
        self.now += TICK;
        for (agent, truth) in
            self.agents.iter_mut().zip(&mut self.truths).filter(|(it, _)| it.next_check_in <= self.now)
        {
            agent.next_check_in = self.now + CHECK_IN_PERIOD;
            if !(agent.is_off || self.is_away || is_bad(agent.runs)) {
                agent.check_in = check_in(self.now, agent.clock_error).following(Some(agent.check_in));
                truth.has_checked_in_with_it |= agent.runs == truth.given;
                truth.ran_well_with.insert(agent.runs);
            }
        }
    }

    fn opening(&self, index: usize) -> Opening {
        Opening::of(if self.truths[index].has_window { &self.windows } else { &[] }, at(self.now))
    }

    fn gather_inputs(&mut self, index: usize) {
        let (opening, now) = (self.opening(index), at(self.now));
        let Agent { inputs, report, check_in, is_released, .. } = &mut self.agents[index];
        (inputs.heard_at, inputs.interim) = (Some(check_in.heard_at), None);
        (inputs.record.report, inputs.record.absences) =
            (Arc::new(report.clone()), self.absences.with(&Absences::default(), now));
        inputs.pacing.set_turn(&inputs.desired, report.turn.as_deref(), self.truths[index].stage);
        inputs.pacing.has_soaked = report.turn.as_ref().is_some_and(|turn| turn.since.0 + self.pace.soak <= now);
        (inputs.pacing.is_paced, inputs.pacing.is_released) = (true, *is_released);
        (inputs.pacing.is_held_by_user, inputs.pacing.closed_until) =
            (self.truths[index].is_held, opening.closed_until());
        inputs.judge_silence(now);
    }

    pub fn reconcile(&mut self, index: usize) -> Result<(), String> {
        self.gather_inputs(index);
        let (now, truth, agent) = (self.now, self.truths[index].clone(), &mut self.agents[index]);
        let inputs = &mut agent.inputs;
        if agent.is_off {
            agent.position = Position::new(inputs, &Outcome::failed(Problem::new(Cause::Unreachable, "", "", "")));
            return Ok(());
        }
        let (change, mut image) = (inputs.desired.change, truth.wanted);
        if let Some((_, previous)) = agent.previous.filter(|(of, _)| inputs.pacing.is_rolling_back && *of == change) {
            let (settings, hold, pending) = (inputs.settings().clone(), Hold::RolledBack, ChangeKind::Rollout);
            inputs.interim = Some(Box::new(Interim { settings, hold, pending, moves: [false; 3], is_rollback: true }));
            image = previous;
        }
        let is_proven = agent.runs == truth.given && inputs.has_checked_in_after(at(agent.started_at));
        let pod_trouble = (agent.runs != truth.given).then(|| "ImagePullBackOff".to_owned());
        let mut diff = Diff {
            health: ObservedHealth { is_proven, is_starting: pod_trouble.is_some(), pod_trouble, ..Default::default() },
            is_well: is_proven,
            is_revert: agent.previous.is_some_and(|(_, previous)| previous == image) && inputs.turn().is_some(),
            is_working: !inputs.sources.is_silent,
            would_restart: image != truth.given,
            ..Diff::default()
        };
        if diff.would_restart {
            diff.because(ChangeKind::Rollout, Field::Image, "");
        }
        let (mut snapshot, hold) = (Snapshot::default(), gate(inputs, &diff, None, at(now)));
        snapshot.is_downstream = true;
        let outcome = plan(inputs, &snapshot, &diff, hold).outcome;
        agent.position = Position::new(inputs, &outcome);
        if outcome.has_settings {
            (agent.report.applied_digest, agent.report.shared) = (Some(inputs.desired.digest), Some(change));
        } else if inputs.is_being_returned() {
            (agent.report.applied_digest, agent.report.shared) = (None, None);
        }
        if hold.is_some() || !diff.would_restart {
            return Ok(());
        }
        self.oracle.check_restart(&self.truths, index, image, now)?;
        if inputs.interim.is_none() {
            let older = agent.previous.filter(|(of, _)| is_still_the_way_back(&of.to_string(), inputs));
            agent.previous = Some((change, older.map_or(truth.given, |(_, older)| older)));
        }
        let truth = &mut self.truths[index];
        (truth.given, truth.has_checked_in_with_it, agent.report.restarted_at) = (image, false, Some(at(now)));
        if image == agent.runs {
            truth.has_checked_in_with_it = !is_bad(image) && agent.check_in.heard_at > at(agent.started_at);
        } else if !is_bad(image) || image % 2 == 0 {
            (agent.runs, agent.started_at, agent.next_check_in) = (image, now, now + 15);
        }
        Ok(())
    }

    pub fn decide(&mut self) {
        let member = |(index, agent): (usize, &Agent)| Member {
            key: Key::global(&index.to_string()),
            rollout: Some(0),
            stage: self.truths[index].stage,
            position: agent.position.clone(),
            closed_until: self.opening(index).closed_until(),
            turn: agent.report.turn.as_deref().cloned(),
            last_turn: agent.report.last_turn.as_deref().cloned(),
            ..Member::default()
        };
        let mut members: Vec<Member> = self.agents.iter().enumerate().map(member).collect();
        let started_at = self.status.started_at.as_ref().map(|time| time.0);
        let rollout = Rollout { pace: &self.pace, revision: self.revision.to_string(), started_at };
        let absences = self.absences.with(&Absences::default(), at(self.now));
        self.status = decide(&[rollout], &mut members, &absences, at(self.now)).progress.remove(0);
        for (agent, member) in self.agents.iter_mut().zip(members) {
            (agent.report.turn, agent.report.last_turn) = (member.turn.map(Box::new), member.last_turn.map(Box::new));
            agent.is_released = member.is_released;
        }
    }
}

pub fn pace(max_concurrent: i32, failure_budget: i32, stages: usize) -> Pace {
    let stages = (0..stages).map(|number| (number.to_string(), Default::default())).collect();
    Pace { stages, max_concurrent, failure_budget, timeout: Duration::from_secs(120), ..Pace::default() }
}
