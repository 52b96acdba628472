//! This expands `$(NAME)` in a service's arguments and variables.

use std::collections::BTreeMap;
use std::ffi::OsString;

pub type Variables = BTreeMap<String, OsString>;

enum Segment<'a> {
    Text(&'a str),
    Variable(&'a str),
}

/// Replaces `$(NAME)` where NAME is known; `$$(NAME)` gives `$(NAME)`.
pub fn expand(text: &str, variables: &Variables) -> OsString {
    let pieces = pieces(text, |name| variables.contains_key(name)).into_iter();
    let values = pieces.filter_map(|piece| match piece {
        Segment::Text(text) => Some(text.as_ref()),
        Segment::Variable(name) => variables.get(name).map(OsString::as_os_str),
    });
    values.collect()
}

/// Returns text that a kubelet expands to the same as [`expand`] does. Left alone, the kubelet
/// would also halve every `$$`.
pub fn for_kubelet(text: &str, is_known: impl Fn(&str) -> bool) -> String {
    let spell = |piece| match piece {
        Segment::Text(text) => text.replace('$', "$$"),
        Segment::Variable(name) => format!("$({name})"),
    };
    pieces(text, is_known).into_iter().map(spell).collect()
}

fn pieces(mut text: &str, is_known: impl Fn(&str) -> bool) -> Vec<Segment<'_>> {
    let mut pieces = Vec::new();
    while let Some((before, after)) = text.split_once("$(") {
        let (name, rest) = after.split_at(after.find(['$', '(', ')']).unwrap_or(after.len()));
        let (piece, rest) = match rest.strip_prefix(')') {
            _ if before.ends_with('$') => (Segment::Text("("), after),
            Some(rest) if is_known(name) => (Segment::Variable(name), rest),
            _ => (Segment::Text("$("), after),
        };
        pieces.extend([Segment::Text(before), piece]);
        text = rest;
    }
    pieces.push(Segment::Text(text));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_names_are_replaced_and_what_they_give_is_not_read_again() {
        let variables =
            Variables::from([("PORT".into(), "80".into()), ("TRICK".into(), "$(PORT)".into())]);
        let cases = [
            ("--port=$(PORT)/$(PORT)", "--port=80/80"),
            ("$(TRICK)", "$(PORT)"),
            ("$$(PORT)", "$(PORT)"),
            ("$(date) $PORT $$ $(PORT", "$(date) $PORT $$ $(PORT"),
            ("$(echo $(PORT))", "$(echo 80)"),
        ];
        for (text, expected) in cases {
            assert_eq!(expand(text, &variables), expected);
        }
    }
}
