//! The command line, which is parsed once, into an [`Invocation`].

use std::path::PathBuf;

use clap::{Args, Command, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::RequestsOptions;
use crate::commands::{
    CommandError, DemoOptions, DrainOptions, Invocation, Remote, ReportOptions, VerifyOptions,
};
use crate::config::{self, ConfigSources, RouterLine, Settings, with_variables};

const AFTER_HELP: &str = "\
Examples:
  moriio-proxy                     Serve on port 10001, and hear pings on 36367
  moriio-proxy demo                Try it with a simulated fleet
  moriio-proxy status              See who has registered, and why not
  moriio-proxy verify              Prove that KV gets from every prefill to every decode
  moriio-proxy report              After a benchmark: which side was the limit, and what to add
  moriio-proxy requests --at 10:32 Find the request that was slow

Start each engine with proxy_ip set to this host and proxy_ping_port to the discovery port, in
kv_connector_extra_config.

Every setting is also a variable and a config key: --max-attempts is MORIIO_PROXY_MAX_ATTEMPTS and
max_attempts. Flags beat variables, which beat the file.";

/// One OpenAI-compatible endpoint for vLLM prefill and decode instances that use MoRIIO.
#[derive(Parser)]
#[command(version, after_help = AFTER_HELP, args_conflicts_with_subcommands = true, args_override_self = true, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    action: Option<Task>,
    #[command(flatten)]
    serving: Serving,
}

#[derive(Args)]
struct Serving {
    /// TOML file of settings
    #[arg(long, value_name = "FILE", env = "MORIIO_PROXY_CONFIG")]
    config: Option<PathBuf>,
    // This declares and checks the flags. The file has yet to be merged with them, so their values
    // are taken from the matches, which tell a flag from a default.
    #[command(flatten)]
    _settings: Settings,
}

#[derive(Subcommand)]
enum Task {
    /// Serve with a simulated fleet, and show one request's two legs
    #[command(after_help = "It also takes every setting of `moriio-proxy --help`.")]
    Demo {
        #[command(flatten)]
        options: DemoOptions,
        #[command(flatten)]
        serving: Serving,
    },
    /// Show a running proxy's fleet; exits 1 unless it is ready
    Status {
        #[command(flatten)]
        remote: Remote,
        /// Print the JSON of /workers
        #[arg(long)]
        json: bool,
        /// Check only that the process answers, for a container's health check
        #[arg(long, conflicts_with = "json")]
        alive: bool,
    },
    /// Show where recent requests spent their time, which side is the limit, and what to add
    Report(ReportOptions),
    /// List the running requests, and the slowest and the failed ones of the last hour
    Requests(RequestsOptions),
    /// Check that KV gets from every prefill to every decode; exits 1 if not
    Verify(VerifyOptions),
    /// Give an instance no new requests, and wait for those that it has
    Drain(DrainOptions),
    /// Bring a drained instance back
    Resume {
        /// The instance's HOST:PORT, as `status` shows it
        address: String,
        #[command(flatten)]
        remote: Remote,
    },
    /// Check settings and print them as TOML, without keys
    Config {
        /// The file to check, in place of --config
        file: Option<PathBuf>,
        #[command(flatten)]
        serving: Serving,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages, one for each command, to a folder
    Man {
        /// Such as /usr/local/share/man/man1
        folder: PathBuf,
    },
}

/// The command, with the variables of this process behind each subcommand that takes settings.
fn command_with_variables() -> Command {
    let command = Cli::command()
        .mut_subcommand("demo", |demo| demo.mut_arg("host", |host| host.default_value("127.0.0.1")))
        .mut_subcommand("demo", with_variables)
        .mut_subcommand("demo", |demo| {
            demo.mut_args(|x| {
                let is_setting = x.get_help_heading().is_some();
                x.hide(is_setting)
            })
        })
        .mut_subcommand("config", with_variables);
    with_variables(command)
}

pub fn parse() -> Result<Invocation, CommandError> {
    config::refuse_empty_security_variables()?;
    let (args, router_line) = RouterLine::translate(std::env::args_os().collect())?;
    let matches = command_with_variables().try_get_matches_from(args)?;
    let cli = Cli::from_arg_matches(&matches)?;
    let action_matches = matches.subcommand().map_or(&matches, |(_name, matches)| matches);
    let sources = |file| ConfigSources::new(action_matches, file, router_line);
    Ok(match cli.action {
        None => Invocation::Serve(sources(cli.serving.config)),
        Some(Task::Demo { options, serving }) => Invocation::Demo(sources(serving.config), options),
        Some(Task::Config { file, serving }) => {
            Invocation::Config(sources(file.or(serving.config)))
        }
        Some(Task::Status { remote, alive: true, .. }) => Invocation::Alive(remote),
        Some(Task::Status { remote, json, .. }) => Invocation::Status { remote, json },
        Some(Task::Report(options)) => Invocation::Report(options),
        Some(Task::Requests(options)) => Invocation::Requests(options),
        Some(Task::Verify(options)) => Invocation::Verify(options),
        Some(Task::Drain(options)) => Invocation::Drain(options),
        Some(Task::Resume { remote, address }) => Invocation::Resume { remote, address },
        Some(Task::Completions { shell }) => {
            Invocation::Completions { shell, command: Box::new(Cli::command()) }
        }
        Some(Task::Man { folder }) => Invocation::Man { folder, command: Box::new(Cli::command()) },
    })
}
