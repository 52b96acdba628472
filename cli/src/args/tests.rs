//! These tests cover the help, and generate the manual's page of commands from it.

use clap::{Arg, CommandFactory};

use super::*;

const OPENING: &str = "# Commands

<!-- This page is generated from the declarations in cli/src/args. -->

`rouse COMMAND --help` and `man rouse-COMMAND` say the same. Every command takes `--config FILE` or `ROUSE_CONFIG`, which is
`rouse.toml` by default.

- NAME is `SERVICE`, or `APP/SERVICE` where that is ambiguous. A tenant's function is `NAMESPACE/POOL/TENANT`.
- The exit status is 0 for done and 1 for failed. It is 2 for bad usage or configuration, a taken port, or a state directory that is in use.
- `wake`, `sleep` and `stop` say on standard error what they are waiting for.
- `init` and `keygen` overwrite nothing. `check` also warns of programs and users that are missing.
- `restore`, and locally `logs`, work while Rouse is not running.
- Only a terminal gets colour, and not with `NO_COLOR`.
";

fn examples(command: &clap::Command) -> Vec<String> {
    let text = command.get_after_help().unwrap().to_string();
    text.lines().skip(1).map(|line| line.trim().into()).collect()
}

fn is_setting(argument: &Arg) -> bool {
    argument.get_help_heading().is_some_and(|heading| heading.starts_with("Settings"))
}

fn row(argument: &Arg) -> String {
    let id = argument.get_id().as_str().to_uppercase();
    let value = argument.get_value_names().map_or(id, |names| names[0].to_string());
    let mut spelling = match argument.get_long() {
        Some(long) if argument.get_action().takes_values() => format!("`--{long} {value}`"),
        Some(long) => format!("`--{long}`"),
        None => format!("`{value}`"),
    };
    spelling.extend(argument.get_short().map(|short| format!(", `-{short}`")));
    spelling.extend(argument.get_env().map(|variable| format!(", `{}`", variable.display())));
    let mut meaning = argument.get_help().unwrap().to_string();
    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values();
        let choices = Vec::from_iter(choices.iter().map(|choice| choice.get_name()));
        meaning.extend((!choices.is_empty()).then(|| format!(": {}", choices.join(", "))));
        let default = argument.get_default_values().first();
        meaning.extend(default.map(|default| format!(" [default: {}]", default.display())));
    }
    format!("| {spelling} | {meaning} |\n")
}

fn section(command: &clap::Command) -> String {
    let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
    let (summary, details) = about.split_once("\n\n").unwrap_or((&about, ""));
    let about = format!("{summary}.\n\n{details}");
    let mut text = format!("\n## `rouse {}`\n\n{}\n", command.get_name(), about.trim_end());
    text += &format!("\n```sh\n{}\n```\n", examples(command).join("\n"));
    let shown = command.get_arguments().filter(|argument| !argument.is_hide_set());
    let (settings, own): (Vec<&Arg>, Vec<&Arg>) = shown.partition(|argument| is_setting(argument));
    if !own.is_empty() {
        text += "\n| Argument | Meaning |\n|---|---|\n";
        text.extend(own.into_iter().map(row));
    }
    if !settings.is_empty() {
        text +=
            "\nIt takes the flag and the variable of every [setting](settings.md) that has them.\n";
    }
    text
}

#[test]
fn every_command_has_examples_and_they_are_accepted() {
    for example in Args::command().get_subcommands().flat_map(examples) {
        let words = example.split_whitespace().take_while(|word| *word != ">");
        assert!(Args::try_parse_from(words).is_ok(), "{example}");
    }
}

#[test]
fn every_argument_has_help_in_plain_text() {
    for command in Args::command().get_subcommands() {
        for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
            let help = argument.get_help().map(ToString::to_string).unwrap_or_default();
            assert!(
                !help.is_empty() && !help.contains("]("),
                "{command} {}: {help}",
                argument.get_id()
            );
        }
    }
}

#[test]
fn the_page_of_commands_is_what_the_declarations_give() {
    let page =
        OPENING.to_owned() + &String::from_iter(Args::command().get_subcommands().map(section));
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/commands.md");
    if std::env::var_os("REGENERATE").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run this test with REGENERATE=1");
}
