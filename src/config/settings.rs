//! Every setting, once. Flags, variables, file keys and `--help` all come from here.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, Command, ValueEnum, value_parser};
use http::HeaderValue;
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

use super::values::{self, Seconds, Secret, timeout};
use crate::health::Pace;
use crate::moriio::{Host, HttpAddress, Versions};
use crate::schedule::{AppendOnDecode, Policy};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum WriteOrder {
    /// At once from vLLM 0.33, and in sequence before
    Auto,
    /// Overlap the transfer with the prefill; before 0.33, a prefill that fails leaks decode's blocks
    AtOnce,
    /// Send the decode leg only after prefill has answered
    InSequence,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Clone, Args)]
pub struct Settings {
    /// Address for both HTTP and discovery; a vllm-router line makes 127.0.0.1 the default
    #[arg(long, default_value = "0.0.0.0", help_heading = "Listening")]
    pub host: Host,
    /// HTTP port [default: 10001, or 30000 with --vllm-pd-disaggregation]
    #[arg(long, help_heading = "Listening")]
    pub port: Option<u16>,
    /// ZMQ port that engines ping: their proxy_ping_port
    #[arg(long, default_value = "36367", value_name = "PORT", help_heading = "Listening")]
    pub service_discovery_port: u16,
    /// Connections that may wait to be accepted; PROXY_LISTEN_BACKLOG sets it too
    #[arg(long, default_value = "8192", value_name = "N", help_heading = "Listening")]
    pub listen_backlog: NonZeroU32,
    /// Threads that serve requests [default: one for every two cores, at most 16]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024), help_heading = "Listening")]
    pub threads: Option<u16>,
    /// Discovery address of other replicas, with which pings, load and drains are shared
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', help_heading = "Listening")]
    pub peer: Vec<HttpAddress>,

    /// Version to assume of an engine whose /version is a development build's or says nothing
    #[arg(long, value_name = "VERSION", help_heading = "Engines")]
    pub engine_version: Option<Versions>,
    /// In WRITE, whether decode is called along with prefill or after its reply
    #[arg(long, default_value = "auto", value_name = "ORDER", help_heading = "Engines")]
    pub write_order: WriteOrder,
    /// Let a pair serve a request whose media are URLs; decode can die if its fetch differs
    #[arg(long, default_value = "false", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "Engines")]
    pub split_remote_media: bool,
    /// The engines' defer_timeout, where /server_info does not show it; READ goes by 60 at most
    #[arg(long, default_value = "60", value_parser = timeout, help_heading = "Engines")]
    pub defer_timeout_secs: Seconds,
    /// Forget an instance after this long with no ping and no healthy probe
    #[arg(long, default_value = "60", value_parser = timeout, help_heading = "Engines")]
    pub forget_after_secs: Seconds,

    /// How ranks are chosen
    #[arg(long, default_value = "cache_aware", help_heading = "Routing")]
    pub policy: Policy,
    /// Replaces --policy for prefill
    #[arg(long, value_name = "POLICY", hide_possible_values = true, help_heading = "Routing")]
    pub prefill_policy: Option<Policy>,
    /// Replaces --policy for decode
    #[arg(long, value_name = "POLICY", hide_possible_values = true, help_heading = "Routing")]
    pub decode_policy: Option<Policy>,
    /// Whether a returning turn may skip prefill, on the decode that holds its conversation
    #[arg(long, default_value = "auto", value_name = "WHEN", help_heading = "Routing")]
    pub append_on_decode: AppendOnDecode,
    /// Sequences that one decode rank is given at once [default: its --max-num-seqs, once that shows]
    #[arg(long, value_name = "N", help_heading = "Routing")]
    pub max_decode_sequences: Option<NonZeroUsize>,
    /// Tries for each sequence, not counting connections that were refused or had gone stale
    #[arg(long, default_value = "4", value_name = "N", help_heading = "Routing")]
    pub max_attempts: NonZeroU32,

    /// Time to first token to serve within; the idle side may then serve a request alone [default: none]
    #[arg(long, value_name = "MS", help_heading = "Latency targets")]
    pub target_ttft_ms: Option<NonZeroU32>,
    /// Mean time per output token to serve each request within [default: none]
    #[arg(long, value_name = "MS", help_heading = "Latency targets")]
    pub target_tpot_ms: Option<NonZeroU32>,

    /// Continue a stream on another pair when its decode dies or stalls
    #[arg(long, default_value = "false", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "Recovery")]
    pub resume_streams: bool,
    /// Repeat one short and one long check this often; 0 turns off all checks of text [default: as often as 1% of
    /// each engine's time allows]
    #[arg(long, help_heading = "Recovery")]
    pub verify_interval_secs: Option<Seconds>,

    /// Folder in which drains and failed pairs outlast the process [default: under
    /// $XDG_STATE_HOME or ~/.local/state]
    #[arg(long, value_name = "DIR", help_heading = "Recovery")]
    pub state_dir: Option<PathBuf>,

    /// How long a request waits when there is no usable pair, before it gets 503
    #[arg(long, default_value = "10", help_heading = "Deadlines")]
    pub pair_wait_secs: Seconds,
    /// How long a request waits in the proxy's queue while that does not move at all
    #[arg(long, default_value = "600", value_parser = timeout, help_heading = "Deadlines")]
    pub queue_timeout_secs: Seconds,
    /// Time allowed to connect to an engine
    #[arg(long, default_value = "3", value_parser = timeout, help_heading = "Deadlines")]
    pub connect_timeout_secs: Seconds,
    /// Time allowed for prefill's reply
    #[arg(long, default_value = "300", value_parser = timeout, help_heading = "Deadlines")]
    pub prefill_timeout_secs: Seconds,
    /// Time allowed from prefill's reply to the first token; if not streamed, to any sign of work
    #[arg(long, default_value = "300", value_parser = timeout, help_heading = "Deadlines")]
    pub first_token_timeout_secs: Seconds,
    /// How long a stream may have no output, or its client may read nothing
    #[arg(long, default_value = "300", value_parser = timeout, help_heading = "Deadlines")]
    pub stream_idle_timeout_secs: Seconds,
    /// Send a comment on a stream that has been silent this long [default: never]
    #[arg(long, help_heading = "Deadlines")]
    pub sse_keep_alive_secs: Option<Seconds>,
    /// Time allowed for a whole request, even one that makes progress [default: none]
    #[arg(long, value_parser = timeout, help_heading = "Deadlines")]
    pub request_timeout_secs: Option<Seconds>,
    /// Time allowed for a client to send its request, and for its connection to be idle
    #[arg(long, default_value = "75", value_parser = timeout, help_heading = "Deadlines")]
    pub client_timeout_secs: Seconds,
    /// Keep serving this long after SIGTERM, for load balancers to notice /ready
    #[arg(long, default_value = "0", help_heading = "Deadlines")]
    pub shutdown_delay_secs: Seconds,
    /// Time allowed for running requests to finish, after --shutdown-delay-secs
    #[arg(long, default_value = "120", help_heading = "Deadlines")]
    pub shutdown_timeout_secs: Seconds,

    /// Most bytes in one request body, or in one reply that is not streamed
    #[arg(long, default_value = "268435456", value_name = "BYTES", help_heading = "Limits")]
    pub max_payload_size: NonZeroUsize,
    /// Most bytes of request bodies in memory at once
    #[arg(long, default_value = "4294967296", value_name = "BYTES", help_heading = "Limits")]
    pub max_buffered_bytes: NonZeroUsize,
    /// Deepest nesting of JSON in a request body
    #[arg(long, default_value = "128", value_name = "N", value_parser = value_parser!(u16).range(2..=512), help_heading = "Limits")]
    pub max_json_depth: u16,
    /// Most sequences in one request: its number of prompts times n
    #[arg(long, default_value = "4096", value_name = "N", help_heading = "Limits")]
    pub max_sequences: NonZeroUsize,
    /// Most sequences waiting in the proxy's queue
    #[arg(long, default_value = "16384", value_name = "N", help_heading = "Limits")]
    pub max_queued_requests: NonZeroUsize,
    /// Most requests at once, running or waiting
    #[arg(long, default_value = "65536", value_name = "N", help_heading = "Limits")]
    pub max_concurrent_requests: NonZeroUsize,
    /// Most registered instances
    #[arg(long, default_value = "1024", value_name = "N", help_heading = "Limits")]
    pub max_instances: NonZeroUsize,
    /// Most bytes in one ping
    #[arg(long, default_value = "16384", value_name = "BYTES", value_parser = value_parser!(u32).range(256..=1 << 20), help_heading = "Limits")]
    pub max_ping_bytes: u32,

    /// Key that clients must present; engines get it too, unless --engine-api-key is set
    #[arg(long, value_name = "KEY", help_heading = "Security")]
    pub api_key: Option<Secret>,
    /// File that holds --api-key
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub api_key_file: Option<PathBuf>,
    /// Key for engines that ask for one; without any, the client's is sent, or OPENAI_API_KEY for a local client
    #[arg(long, value_name = "KEY", help_heading = "Security")]
    pub engine_api_key: Option<Secret>,
    /// File that holds --engine-api-key
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub engine_api_key_file: Option<PathBuf>,
    /// Key for routes that change things; without it, only loopback callers may use them
    #[arg(long, value_name = "KEY", help_heading = "Security")]
    pub admin_key: Option<Secret>,
    /// File that holds --admin-key
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub admin_key_file: Option<PathBuf>,
    /// Network in which engines and replicas may be [default: loopback, the private ranges and
    /// this host's subnets]
    #[arg(long, value_name = "CIDR", value_parser = values::network, value_delimiter = ',', help_heading = "Security")]
    pub allow_instance: Vec<IpNet>,
    /// PEM certificate chain, to serve HTTPS
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub tls_cert: Option<PathBuf>,
    /// PEM private key for --tls-cert
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub tls_key: Option<PathBuf>,
    /// Origin whose web pages may call the API, or * [default: none]
    #[arg(long, value_name = "ORIGIN", value_parser = values::origin, value_delimiter = ',', help_heading = "Security")]
    pub cors_origin: Vec<HeaderValue>,

    /// error, warn, info or debug
    #[arg(long, default_value = "info", value_name = "LEVEL", value_parser = values::log_level, help_heading = "Telemetry")]
    pub log_level: LevelFilter,
    /// Form of log lines
    #[arg(long, default_value = "text", value_name = "FORMAT", help_heading = "Telemetry")]
    pub log_format: LogFormat,
    /// Log a line for every request
    #[arg(long, default_value = "false", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "Telemetry")]
    pub access_log: bool,
    /// Second port for /metrics, which shows every tenant's series with no key
    #[arg(long, value_name = "PORT", help_heading = "Telemetry")]
    pub prometheus_port: Option<u16>,
    /// Address for --prometheus-port [default: --host, or 127.0.0.1 on a vllm-router line]
    #[arg(long, value_name = "HOST", help_heading = "Telemetry")]
    pub prometheus_host: Option<Host>,
    /// OTLP/HTTP collector for spans, such as http://127.0.0.1:4318
    #[arg(long, value_name = "URL", help_heading = "Telemetry")]
    pub otlp_endpoint: Option<reqwest::Url>,

    /// Makes 30000 the default port
    #[arg(long, default_value = "false", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "As in vllm-router")]
    pub vllm_pd_disaggregation: bool,
    /// Address for discovery, in place of --host and --service-discovery-port
    #[arg(long, value_name = "HOST:PORT", help_heading = "As in vllm-router")]
    pub vllm_discovery_address: Option<HttpAddress>,
    /// No effect: only moriio is accepted
    #[arg(long, value_name = "NAME", value_parser = ["moriio"], ignore_case = true, help_heading = "As in vllm-router")]
    pub kv_connector: Option<String>,
    /// No effect: instances register by ping, or in the config file
    #[arg(long, value_name = "URL", num_args = 1..=2, help_heading = "As in vllm-router")]
    pub prefill: Vec<String>,
    /// No effect: instances register by ping, or in the config file
    #[arg(long, value_name = "URL", help_heading = "As in vllm-router")]
    pub decode: Vec<String>,
    /// No effect: DP sizes come from pings
    #[arg(long, value_name = "N", help_heading = "As in vllm-router")]
    pub intra_node_data_parallel_size: Option<u32>,
}

impl Settings {
    /// A command with one argument for each setting, whose id is the setting's key in the file.
    pub(super) fn command() -> Command {
        Self::augment_args(Command::new("settings"))
    }

    pub fn check_pace(&self) -> Pace {
        match self.verify_interval_secs {
            None => Pace::ByCost,
            Some(Seconds(Duration::ZERO)) => Pace::Never,
            Some(Seconds(interval)) => Pace::Every(interval),
        }
    }

    /// 0 means never, so that a flag can turn off what the file turns on.
    pub fn sse_keep_alive(&self) -> Option<Duration> {
        self.sse_keep_alive_secs.map(|seconds| seconds.0).filter(|silence| !silence.is_zero())
    }
}

/// The values of some settings by key, as they would be written after their flags.
pub type Layer = std::collections::BTreeMap<String, Vec<std::ffi::OsString>>;
