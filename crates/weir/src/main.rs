//! The `weir` command line: argument parsing, dispatch and exit codes.

mod check;
mod commands;
mod config;
mod config_digest;
mod logging;
mod run;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use crate::commands::{AdminClient, EntityArgs, doctor, explain, fleet, quota, suggest, token, top, usage};
use crate::config::ConfigSource;
use crate::terminal::{escape_control_chars, write_stdout};

#[derive(Parser)]
#[command(name = "weir", version, about)]
enum Command {
    /// Run the proxy
    Run {
        #[command(flatten)]
        source: ConfigSource,
        #[command(flatten)]
        logging: logging::LogOptions,
    },
    /// Validate the configuration and show which clients share each budget
    Check {
        #[command(flatten)]
        source: ConfigSource,
        /// Do not open passwords, keys or certificates, for a CI job that has no production secrets
        #[arg(long)]
        offline: bool,
    },
    /// Test DNS, TLS, authentication and every broker, and print a fix for each failure
    Doctor {
        #[command(flatten)]
        source: ConfigSource,
    },
    /// View and change the quotas of a running proxy
    Quota {
        #[command(flatten)]
        admin_client: AdminClient,
        #[command(subcommand)]
        command: quota::QuotaCommand,
    },
    /// Show the rules that apply to a client, and the rules that they override
    Explain {
        #[command(flatten)]
        admin_client: AdminClient,
        #[command(flatten)]
        client: EntityArgs,
    },
    /// Show current client rates, throttled clients and the limits that throttle them
    Top {
        #[command(flatten)]
        admin_client: AdminClient,
        #[command(flatten)]
        options: top::Options,
    },
    /// Report bytes, requests, throttle time and cost over a time range
    Usage {
        #[command(flatten)]
        admin_client: AdminClient,
        #[command(flatten)]
        options: usage::Options,
    },
    /// Print a config file with quotas derived from recorded usage
    Suggest {
        #[command(flatten)]
        admin_client: AdminClient,
        #[command(flatten)]
        options: suggest::Options,
    },
    /// Create, list and revoke the named tokens of the admin port
    Token {
        #[command(flatten)]
        admin_client: AdminClient,
        #[command(subcommand)]
        command: token::TokenCommand,
    },
    /// Manage the fleet that a config file names
    Fleet {
        #[command(subcommand)]
        command: fleet::FleetCommand,
    },
    /// Exit with status 0 if a running proxy is ready
    Health {
        #[command(flatten)]
        admin_client: AdminClient,
    },
    /// Print the config file's JSON schema, for validation in an editor or CI
    Schema,
    /// Print a shell completion script
    Completions {
        /// The shell to generate the script for
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let mut log_guard = None;
    let command = Command::parse();
    // As with diff(1), status 1 is reserved for differences.
    let is_diff = matches!(command, Command::Quota { command: quota::QuotaCommand::Diff { .. }, .. });
    let result = match command {
        Command::Run { source, logging } => logging.init_subscriber().and_then(|guard| {
            log_guard = Some(guard);
            run::run_proxy(source)
        }),
        Command::Check { source, offline } => check::run_check(&source, offline),
        Command::Doctor { source } => doctor::run_doctor(&source),
        Command::Quota { admin_client, command } => quota::run_quota(&admin_client, command),
        Command::Explain { admin_client, client } => explain::run_explain(&admin_client, client),
        Command::Top { admin_client, options } => top::run_top(&admin_client, options),
        Command::Usage { admin_client, options } => usage::run_usage(&admin_client, options),
        Command::Suggest { admin_client, options } => suggest::run_suggest(&admin_client, options),
        Command::Token { admin_client, command } => token::run_token(&admin_client, command),
        Command::Fleet { command } => fleet::run_fleet(command),
        Command::Health { admin_client } => admin_client.check_readiness(),
        Command::Schema => write_stdout(format!("{:#}\n", config::generate_schema().as_value())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "weir", &mut script);
            write_stdout(script)
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader closed stdout, as `head` does.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => ExitCode::SUCCESS,
        Err(error) if error.is::<quota::DifferencesFound>() => ExitCode::FAILURE,
        Err(error) => {
            // The message may quote a key or a file name.
            let line =
                String::from_iter(format!("error: {error:#}").lines().map(|line| escape_control_chars(line) + "\n"));
            match &mut log_guard {
                Some(guard) => guard.last_line = Some(line),
                None => _ = io::stderr().write_all(line.as_bytes()),
            }
            if is_diff { ExitCode::from(2) } else { ExitCode::FAILURE }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the path of each command and argument under `command` that has no help text.
    fn find_blank_help(command: &clap::Command, path: &str) -> Vec<String> {
        let is_blank =
            |help: Option<&clap::builder::StyledStr>| help.is_none_or(|help| help.to_string().trim().is_empty());
        let mut paths = Vec::from_iter(is_blank(command.get_about()).then(|| path.to_owned()));
        let blank_args = command.get_arguments().filter(|arg| is_blank(arg.get_help()));
        paths.extend(blank_args.map(|arg| format!("{path} {}", arg.get_id())));
        for subcommand in command.get_subcommands() {
            paths.extend(find_blank_help(subcommand, &format!("{path} {}", subcommand.get_name())));
        }
        paths
    }

    #[test]
    fn every_command_and_argument_has_help() {
        Command::command().debug_assert();
        assert_eq!(find_blank_help(&Command::command(), "weir"), [""; 0]);
    }
}
