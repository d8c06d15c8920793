//! The command line, and how flags, variables and the config file are layered.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Args, Command, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{DemoOptions, DrainOptions, Remote, VerifyOptions};
use crate::config::{Config, ConfigFile, RouterLine, Settings};

const AFTER_HELP: &str = "\
Examples:
  moriio-proxy                     Serve on port 10001, and hear pings on 36367
  moriio-proxy demo                Try it with a simulated fleet
  moriio-proxy status              See who has registered, and why not
  moriio-proxy verify              Prove that KV gets from every prefill to every decode

Start each engine with proxy_ip set to this host and proxy_ping_port to the discovery port, in
kv_connector_extra_config.

Every setting is also a variable and a config key: --max-attempts is MORIIO_PROXY_MAX_ATTEMPTS and
max_attempts. Flags beat variables, which beat the file.";

/// One OpenAI-compatible endpoint for vLLM prefill and decode instances that use MoRIIO.
#[derive(Parser)]
#[command(version, after_help = AFTER_HELP, args_conflicts_with_subcommands = true, args_override_self = true, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    serving: Serving,
}

#[derive(Args)]
pub struct Serving {
    /// TOML file of settings
    #[arg(long, value_name = "FILE", env = "MORIIO_PROXY_CONFIG")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Subcommand)]
enum Action {
    /// Serve with a simulated fleet, and show one request's two legs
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
}

pub enum Invocation {
    Serve(Arc<Config>),
    Demo(Arc<Config>, DemoOptions),
    Config(Arc<Config>, ArgMatches),
    Status { remote: Remote, json: bool },
    Alive(Remote),
    Verify(VerifyOptions),
    Drain(DrainOptions),
    Resume { remote: Remote, address: String },
    Completions(clap_complete::Shell),
}

pub fn command() -> Command {
    Cli::command()
}

/// One argument for each setting.
pub fn settings_command() -> Command {
    Settings::augment_args(Command::new("settings"))
}

fn variable_for(key: &str) -> Option<String> {
    let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let own = format!("MORIIO_PROXY_{}", key.to_uppercase());
    match (key, value(&own)) {
        // Kubernetes sets this one by itself, beside any Service that is named moriio-proxy.
        ("port", Some(link)) if link.starts_with("tcp://") => None,
        (_, Some(_)) => Some(own),
        ("listen_backlog", None) => {
            value("PROXY_LISTEN_BACKLOG").map(|_| "PROXY_LISTEN_BACKLOG".into())
        }
        (_, None) => None,
    }
}

fn layered(mut command: Command, file: &ConfigFile) -> Command {
    let keys: Vec<String> =
        settings_command().get_arguments().map(|arg| arg.get_id().to_string()).collect();
    let layer = |mut arg: Arg| {
        let key = arg.get_id().to_string();
        if let Some(values) = file.values.get(&key).filter(|values| !values.is_empty()) {
            arg = arg.default_values(values.clone());
        }
        match variable_for(&key).filter(|_| keys.contains(&key)) {
            Some(variable) => arg.env(variable).hide_env_values(true),
            None => arg,
        }
    };
    command = command.mut_subcommand("demo", |demo| {
        demo.mut_arg("host", |host| host.default_value("127.0.0.1"))
    });
    for name in ["demo", "config"] {
        command = command.mut_subcommand(name, |subcommand| subcommand.mut_args(layer));
    }
    command.mut_args(layer)
}

/// Exits, as clap does, on `--help` and on a mistake in a flag.
fn parse_with(args: &[OsString], file: &ConfigFile) -> (Cli, ArgMatches) {
    let matches = layered(command(), file).get_matches_from(args);
    (Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()), matches)
}

pub fn parse() -> Result<Invocation, String> {
    // An empty secret must not quietly turn a check off.
    for key in
        ["API_KEY", "API_KEY_FILE", "ADMIN_KEY", "ADMIN_KEY_FILE", "ALLOW_INSTANCE", "TLS_CERT"]
    {
        if std::env::var_os(format!("MORIIO_PROXY_{key}")).is_some_and(|value| value.is_empty()) {
            return Err(format!("MORIIO_PROXY_{key} is empty; give it a value, or unset it"));
        }
    }
    let (args, router_line) = RouterLine::translate(std::env::args_os().collect())
        .unwrap_or_else(|error| clap::Error::raw(ErrorKind::InvalidValue, error + "\n").exit());
    // Twice: first to find the file, then with its values as the defaults.
    let (first, _) = parse_with(&args, &ConfigFile::default());
    let path = match first.action {
        None => first.serving.config,
        Some(Action::Demo { serving, .. }) => serving.config,
        Some(Action::Config { file, serving }) => file.or(serving.config),
        Some(_) => None,
    };
    let file = path
        .map(|path| ConfigFile::read(&path, &settings_command()))
        .transpose()?
        .unwrap_or_default();
    let (cli, matches) = parse_with(&args, &file);
    let config = |serving: Serving| {
        let openai_key = std::env::var("OPENAI_API_KEY").ok();
        Config::new(serving.settings, file.instances, openai_key, router_line)
    };
    Ok(match cli.action {
        None => Invocation::Serve(config(cli.serving)?),
        Some(Action::Demo { options, serving }) => Invocation::Demo(config(serving)?, options),
        Some(Action::Config { serving, .. }) => Invocation::Config(
            config(serving)?,
            matches.subcommand_matches("config").cloned().unwrap_or_default(),
        ),
        Some(Action::Status { remote, alive: true, .. }) => Invocation::Alive(remote),
        Some(Action::Status { remote, json, .. }) => Invocation::Status { remote, json },
        Some(Action::Verify(options)) => Invocation::Verify(options),
        Some(Action::Drain(options)) => Invocation::Drain(options),
        Some(Action::Resume { remote, address }) => Invocation::Resume { remote, address },
        Some(Action::Completions { shell }) => Invocation::Completions(shell),
    })
}
