//! This parses those of Traefik's rules that name only hosts and path prefixes.

/// Brackets may be nested this deep, and a rule may come to this many alternatives.
const MOST_DEPTH: usize = 16;
const MOST_ALTERNATIVES: usize = 256;

/// A request meets this if it has both what is given.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Alternative {
    pub host: Option<String>,
    pub prefix: Option<String>,
}

struct Parser<'a> {
    rest: &'a str,
}

/// Returns `None` for a rule that says anything else, or is not well formed.
pub fn parse(rule: &str) -> Option<Vec<Alternative>> {
    let mut parser = Parser { rest: rule };
    parser.any_of(0).filter(|_| parser.rest.trim().is_empty())
}

impl Parser<'_> {
    fn any_of(&mut self, depth: usize) -> Option<Vec<Alternative>> {
        let mut alternatives = self.all_of(depth)?;
        while self.skip("||") {
            alternatives.extend(self.all_of(depth)?);
        }
        (alternatives.len() <= MOST_ALTERNATIVES).then_some(alternatives)
    }

    fn all_of(&mut self, depth: usize) -> Option<Vec<Alternative>> {
        let mut alternatives = self.term(depth)?;
        while self.skip("&&") {
            let others = self.term(depth)?;
            if alternatives.len() * others.len() > MOST_ALTERNATIVES {
                return None;
            }
            let pairs =
                alternatives.iter().flat_map(|one| others.iter().map(|other| one.and(other)));
            alternatives = pairs.collect::<Option<_>>()?;
        }
        Some(alternatives)
    }

    fn term(&mut self, depth: usize) -> Option<Vec<Alternative>> {
        if depth < MOST_DEPTH && self.skip("(") {
            return self.any_of(depth + 1).filter(|_| self.skip(")"));
        }
        let alternative: fn(String) -> Alternative = if self.skip("Host") {
            |host| Alternative { host: Some(host), prefix: None }
        } else if self.skip("PathPrefix") {
            |prefix| Alternative { host: None, prefix: Some(prefix) }
        } else {
            return None;
        };
        // Traefik 2 takes several arguments.
        let mut alternatives = Vec::new();
        while self.skip(if alternatives.is_empty() { "(" } else { "," }) {
            alternatives.push(alternative(self.quoted()?));
        }
        (!alternatives.is_empty() && self.skip(")")).then_some(alternatives)
    }

    fn quoted(&mut self) -> Option<String> {
        let quote = ["`", "\""].into_iter().find(|quote| self.skip(quote))?;
        let (text, rest) = self.rest.split_once(quote)?;
        self.rest = rest;
        Some(text.into())
    }

    /// Moves past `token` if that comes next, and says whether it did.
    fn skip(&mut self, token: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }
}

impl Alternative {
    fn and(&self, other: &Self) -> Option<Self> {
        let either = |one: &Option<String>, other: &Option<String>| match (one, other) {
            (Some(_), Some(_)) => None,
            _ => Some(one.clone().or(other.clone())),
        };
        Some(Self {
            host: either(&self.host, &other.host)?,
            prefix: either(&self.prefix, &other.prefix)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn routes(rule: &str) -> Option<String> {
        let spell =
            |Alternative { host, prefix }| host.unwrap_or_default() + &prefix.unwrap_or_default();
        Some(Vec::from_iter(parse(rule)?.into_iter().map(spell)).join(" "))
    }

    #[test]
    fn hosts_and_prefixes_are_multiplied_out_and_and_binds_tighter_than_or() {
        let cases = [
            ("Host(`a`)", "a"),
            (" Host( \"a\" , `b` ) ", "a b"),
            ("Host(`a`) || Host(`b`) && PathPrefix(`/x`)", "a b/x"),
            ("(Host(`a`) || Host(`b`)) && PathPrefix(`/x`)", "a/x b/x"),
            ("PathPrefix(`/x`)&&Host(`a`)", "a/x"),
        ];
        for (rule, expected) in cases {
            assert_eq!(routes(rule).as_deref(), Some(expected), "{rule}");
        }
    }

    #[test]
    fn a_rule_that_narrows_in_any_other_way_is_not_taken_for_a_wider_one() {
        let deep = format!("{}Host(`a`){}", "(".repeat(100_000), ")".repeat(100_000));
        let rules = [
            "Host(`a`) && ClientIP(`10.0.0.0/8`)",
            "Host(`a`) && !PathPrefix(`/admin`)",
            "Host(`a`) && Path(`/x`)",
            "Host(`a`) && Host(`b`)",
            "HostRegexp(`.+`)",
            "Host(`a`) Host(`b`)",
            "Host(`a`",
            "Host()",
            "",
            &deep,
        ];
        for rule in rules {
            assert_eq!(routes(rule), None, "{rule:.60}");
        }
    }

    proptest! {
        #[test]
        fn no_text_makes_the_parser_panic(rule in r#"(Host|PathPrefix|[()`",é ]|&&|\|\|){0,24}"#) {
            prop_assert!(parse(&rule).is_none_or(|alternatives| !alternatives.is_empty()));
        }
    }
}
