//! This reads an `env_file`, in the form that Compose and the dotenv libraries share.
//!
//! Those libraries also replace `$NAME` from the reader's own environment, which here holds other services'
//! secrets, and they quote a line that they refuse. So none of them is used.

use super::environment::is_variable;
use super::reader::Entry;

/// This is a name and its value.
type Variable = (String, String);

/// Reads the file that the entry names.
pub(super) fn read(entry: &Entry<'_>) -> Option<Vec<Variable>> {
    let path = entry.path()?;
    entry.note_dependency(&path);
    let text = match crate::text::read(&path) {
        Ok(text) => text.replace("\r\n", "\n").replace('\r', "\n"),
        Err(cause) => {
            let fix = "correct the path, which starts at this file's directory";
            return entry.error(format!("cannot read {}: {cause}", path.display()), fix);
        }
    };
    let mut variables = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        match parse_line(rest) {
            Ok((variable, after)) => {
                variables.extend(variable);
                rest = after.trim_start();
            }
            Err(mistake) => {
                let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
                let message = format!("line {line} of {} {mistake}", path.display());
                return entry.error(message, "write NAME=value on each line, or NAME=\"value\"");
            }
        }
    }
    Some(variables)
}

/// Parses a comment or a variable, and returns the text after it.
fn parse_line(text: &str) -> Result<(Option<Variable>, &str), &'static str> {
    let (line, after_line) = split_line(text);
    if line.starts_with('#') {
        return Ok((None, after_line));
    }
    let (name, unparsed) = line.split_once('=').ok_or("has no =")?;
    let name = name.strip_prefix("export ").unwrap_or(name).trim();
    if !is_variable(name) {
        return Err("has no valid name before its =");
    }
    // A quoted value may go on over several lines.
    let onward = text[line.len() - unparsed.len()..].trim_start_matches([' ', '\t']);
    let (value, after) = match onward.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (value, after_quote) = parse_quoted(&onward[1..], quote)?;
            let (trailing, after) = split_line(after_quote);
            if !without_comment(trailing).is_empty() {
                return Err("has text after its closing quote");
            }
            (value, after)
        }
        Some('“' | '‘') => return Err("has curly quotes"),
        _ => (without_comment(unparsed).into(), after_line),
    };
    if value.contains('\0') {
        return Err("has a NUL character");
    }
    Ok((Some((name.into(), value)), after))
}

/// Between double quotes a backslash escapes. Between single quotes everything stands for itself.
fn parse_quoted(text: &str, quote: char) -> Result<(String, &str), &'static str> {
    let mut value = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            _ if character == quote => return Ok((value, characters.as_str())),
            '\\' if quote == '"' => match characters.next() {
                Some('n') => value.push('\n'),
                Some('r') => value.push('\r'),
                Some('t') => value.push('\t'),
                Some(escaped @ ('"' | '\\' | '$')) => value.push(escaped),
                other => value.extend(['\\'].into_iter().chain(other)),
            },
            _ => value.push(character),
        }
    }
    Err("has a quote that is never closed")
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// A `#` begins a comment only after white space, so that it may be part of a URL or a password.
fn without_comment(text: &str) -> &str {
    let end = [" #", "\t#"].iter().filter_map(|start| text.find(start)).min();
    text[..end.unwrap_or(text.len())].trim()
}
