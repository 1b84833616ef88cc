//! The examples that end each command's `--help`.

use clap::Command;
use itertools::Itertools;

/// An example's purpose, and its command line.
type Example = (&'static str, &'static str);

/// The examples in `master --help`.
const FIRST_STEPS: [Example; 5] = [
    ("Run three nodes, with the status page at http://127.0.0.1:17010/", "master dev"),
    ("From another terminal, see how they are", "master cluster status"),
    ("Write a key", "master kv put demo greeting hello"),
    ("Read it through another node", "master kv get demo greeting --addr 127.0.0.1:17012"),
    ("See a command's flags and examples", "master help volume create"),
];

/// The examples of all commands. A command's help shows those whose line begins with that command.
#[rustfmt::skip]
const EXAMPLES: &[Example] = &[
    ("Three nodes, on ports 17010 to 17012", "master dev"),
    ("Five nodes, beside another cluster", "master dev --nodes 5 --port 18010 --data-dir five"),
    ("A cluster of one", "master serve --id 1 --listen 127.0.0.1:17010 --data-dir one"),
    ("The first of three founders, each on its own host", "master serve --id 1 --listen 0.0.0.0:17010 --data-dir /var/lib/raftstore \\\n    \
        --peers 1:a.example:17010,2:b.example:17010,3:c.example:17010 \\\n    \
        --secret-file secret --token-file token"),
    ("Join a running cluster", "master serve --id 4 --listen 127.0.0.1:17013 --data-dir four --join 127.0.0.1:17010"),
    ("See what giving up nodes 2 and 3 would do", "master recover --data-dir one --lost 2,3 --dry-run"),
    ("Give them up", "master recover --data-dir one --lost 2,3 --accept-data-loss"),
    ("A line for each replica", "master wal dump --data-dir one"),
    ("The entries of one partition", "master wal dump --data-dir one --partition 2"),
    ("Look for damage", "master wal verify --data-dir one"),
    ("What is wrong, if anything", "master cluster status"),
    ("The same of a secured cluster, for a script", "master cluster status --addr https://a.example:17010 --token-file token --json"),
    ("Each node's state and load", "master node list"),
    ("Wait until node 2 can be restarted", "master node safe-to-stop 2 --wait"),
    ("Drain node 4, and wait until it has left", "master node remove 4"),
    ("Call that removal off", "master node keep 4"),
    ("Let node 2 rejoin with an empty disk", "master node replace 2"),
    ("Keys spread over 64 partitions by their hash", "master volume create orders --partitions 64 --capacity 100"),
    ("Keys in three ranges", "master volume create names --layout range --split-keys g,p"),
    ("The volumes with `ord` in their name", "master volume list ord"),
    ("Where each partition is", "master volume info orders --partitions"),
    ("Keep five copies", "master volume update orders --replicas 5"),
    ("Hand it to another user", "master volume update orders --owner alice"),
    ("Allow 200 GiB", "master volume expand orders 200"),
    ("Allow only 50 GiB", "master volume shrink orders 50"),
    ("Check that its replicas are alike", "master volume verify orders"),
    ("Delete it, with no question asked", "master volume delete orders"),
    ("Its replicas and its leader", "master partition info 2"),
    ("Each partition's range, size and load", "master partition list --volume orders"),
    ("Give the keys from `m` on to a new one", "master partition split 2 --at m"),
    ("Take the next one in", "master partition merge 2"),
    ("Have node 3 lead it", "master partition transfer 2 --to 3"),
    ("Move its replica from node 1 to node 4", "master partition move 2 --from 1 --to 4"),
    ("Make a user, and print its keys", "master user create alice --description billing"),
    ("Every user, with the secret keys", "master user list --json"),
    ("One user's keys and volumes", "master user info alice"),
    ("Retire keys that have leaked", "master user rotate-keys alice"),
    ("Let a user read another's volume", "master user grant alice orders read"),
    ("Take that back", "master user revoke alice orders"),
    ("Delete a user", "master user delete alice"),
    ("Write a key", "master kv put demo greeting hello"),
    ("Write it only if nobody has since version 1", "master kv put demo greeting hi --if-version 1"),
    ("Read a key", "master kv get demo greeting"),
    ("Delete a key", "master kv delete demo greeting"),
    ("The first ten keys with a prefix", "master kv scan demo --prefix fruit/ --limit 10"),
    ("Write a key that expires", "master kv put demo session/7 ann --ttl 30s"),
    ("Delete every key with a prefix", "master kv delete demo --prefix session/"),
    ("Print the keys with a prefix, and then their changes", "master kv watch demo --prefix config/ --initial"),
    ("Write the keys to a file, as JSON Lines", "master kv export demo --out keys.jsonl"),
    ("Load such a file", "master kv import demo keys.jsonl"),
    ("Run a job on one host at a time", "master lock run demo nightly -- ./report.sh"),
    ("Skip it if it is running elsewhere", "master lock run demo nightly --wait 0s -- ./report.sh"),
    ("Who holds which lock", "master lock list demo"),
    ("Copy every user and volume to a file", "master backup --out today.backup"),
    ("Compress it on the way", "master backup --out - | gzip > today.backup.gz"),
    ("Load all of it into another cluster", "master restore --from today.backup --addr 127.0.0.1:18010"),
    ("Bring one deleted volume back", "master restore --from today.backup --volume orders"),
    ("Restore it beside the live one", "master restore --from today.backup --volume orders --as orders-old"),
    ("Only check the file", "master restore --from today.backup --check"),
    ("For this Bash, or as a line of ~/.bashrc", "source <(master completions bash)"),
    ("For Zsh, in a folder of its fpath", "master completions zsh > ~/.zfunc/_master"),
    ("For fish", "master completions fish > ~/.config/fish/completions/master.fish"),
];

pub(crate) fn first_steps() -> String {
    section(FIRST_STEPS.iter())
}

/// Adds examples to the help of a command, and of each subcommand beneath it.
pub(crate) fn attach(command: Command) -> Command {
    attach_beneath(&["master"], command)
}

fn attach_beneath(parents: &[&str], command: Command) -> Command {
    let name = command.get_name().to_owned();
    let path = [parents, &[name.as_str()]].concat();
    let examples = section(EXAMPLES.iter().filter(|(_, line)| words(line).starts_with(&path)));
    let help = command.get_after_help().map(ToString::to_string).into_iter().chain([examples]);
    let help = Vec::from_iter(help).join("\n\n");
    command.after_help(help).mut_subcommands(|command| attach_beneath(&path, command))
}

fn section<'a>(examples: impl Iterator<Item = &'a Example>) -> String {
    let examples = examples.map(|(purpose, line)| format!("  # {purpose}\n  {line}")).join("\n\n");
    format!("Examples:\n{examples}")
}

/// Splits an example into the program and its arguments, and leaves out pipes and other shell syntax.
fn words(line: &str) -> Vec<&str> {
    let call = line.trim_start_matches("source <(").split(['|', '>', ')']).next().unwrap_or(line);
    call.split_whitespace().filter(|&word| word != "\\").collect()
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::cli::arguments;

    #[test]
    fn every_example_parses() {
        for (_, line) in FIRST_STEPS.iter().chain(EXAMPLES) {
            if let Err(error) = arguments::Command::try_parse_from(words(line)) {
                assert_eq!(error.kind(), ErrorKind::DisplayHelp, "{line}: {error}");
            }
        }
    }

    #[test]
    fn every_commands_help_has_an_example_of_it() {
        let mut commands = vec![("master".to_owned(), arguments::Command::command())];
        while let Some((path, mut command)) = commands.pop() {
            let beneath = |it: &Command| (format!("{path} {}", it.get_name()), it.clone());
            commands.extend(command.get_subcommands().map(beneath));
            let help = command.render_long_help().to_string();
            let examples = help.split_once("\nExamples:\n").unwrap_or_default().1;
            assert!(examples.contains(&path), "`{path}` needs a line in EXAMPLES");
        }
    }
}
