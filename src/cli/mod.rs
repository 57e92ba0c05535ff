//! The command line: one file per command.

mod agent_log;
mod check;
mod connection;
mod explain;
pub mod files;
mod flags;
mod fleet_view;
mod import;
mod join;
mod logs;
mod manager;
#[cfg(test)]
mod manual;
mod move_to;
mod onboarding;
mod output;
mod plan;
pub mod redaction;
mod release;
mod render;
mod revoke;
mod rollout;
mod rotate;
mod run;
mod status;
mod support_bundle;
mod targets;
mod validation;

use std::process::ExitCode;

use clap::{CommandFactory as _, Parser, Subcommand};

use self::output::Error;

/// Installs, registers and updates Rancher Fleet's agents, and redeploys them only on a real change.
#[derive(Parser)]
#[command(version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the operator
    #[command(visible_alias = "agentmanagement")]
    Run(run::Arguments),
    /// Add a cluster through its kubeconfig, and wait until its agent is ready
    Import(import::Arguments),
    /// Add a site that the management cluster cannot reach, and print the manifests to apply there
    Join(join::Arguments),
    /// Show the fleet at a glance, with troubled clusters first
    Status(status::Arguments),
    /// Show one agent's settings, their sources, and why it last changed
    Explain(explain::Arguments),
    /// Show the log of an imported cluster's agent
    Logs(logs::Arguments),
    /// Write objects, Events, logs and versions to a tar.gz, without secrets
    SupportBundle(support_bundle::Arguments),
    /// Show what would be written to which agents and why, writing nothing
    Plan(plan::Arguments),
    /// Follow the rollouts that AgentPolicies pace
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Give agents new credentials, with one restart each. As in any forced redeploy, changes that are held go along
    Rotate(rotate::Arguments),
    /// Take an agent's credential away, and give it no other. An agent that registered itself must then join on site
    Revoke(revoke::Arguments),
    /// Move agents to another management cluster, if that would keep their workloads
    Move(move_to::Arguments),
    /// Print an agent's manifests from files, offline
    Render(render::Arguments),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Hand the agents back to Fleet, once the operator has stopped
    Release(release::Arguments),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::try_parse() {
        Ok(cli) => execute(cli),
        // clap would exit with 2, which `plan` uses to say that there are changes.
        Err(error) if error.use_stderr() => error.print().map(|()| ExitCode::FAILURE).map_err(Error::from),
        Err(help) => {
            output::attempt(|| help.print());
            Ok(ExitCode::SUCCESS)
        }
    };
    outcome.and_then(|status| output::finish().map(|()| status)).unwrap_or_else(|error| {
        let is_a_request = error.is::<crate::kubernetes::RequestError>();
        let remedy = if is_a_request { ". Check --kubeconfig, --context and your permissions." } else { "" };
        output::note(&format!("error: {error}{remedy}"));
        ExitCode::FAILURE
    })
}

fn execute(cli: Cli) -> Result<ExitCode, Error> {
    crate::kubernetes::raise_file_limit();
    let execute = async {
        match cli.command {
            Command::Run(arguments) => run::run(arguments).await,
            Command::Import(arguments) => import::run(arguments).await,
            Command::Join(arguments) => join::run(arguments).await,
            Command::Logs(arguments) => logs::run(arguments).await,
            Command::SupportBundle(arguments) => support_bundle::run(arguments).await,
            Command::Status(arguments) => status::run(arguments).await,
            Command::Explain(arguments) => explain::run(arguments).await,
            Command::Plan(arguments) => plan::run(arguments).await,
            Command::Rollout(command) => rollout::run(command).await,
            Command::Rotate(arguments) => rotate::run(arguments).await,
            Command::Revoke(arguments) => revoke::run(arguments).await,
            Command::Move(arguments) => move_to::run(arguments).await,
            Command::Render(arguments) => render::run(arguments),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), crate::api::OPERATOR, &mut script);
                output::print(script);
                Ok(ExitCode::SUCCESS)
            }
            Command::Release(arguments) => release::run(arguments).await,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(execute);
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
