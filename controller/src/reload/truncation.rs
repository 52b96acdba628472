//! This tells a half-saved file from a shortened one. The first half of a TOML file is often valid.

use std::collections::HashSet;

use rouse_shared::config::Problem;

use super::Loaded;

/// Finds a file of `new` that is only the beginning of what it was in `old`, and stops where no
/// author would: in the middle of a line, or of a service that is lost by it.
pub fn find(old: &Loaded, new: &Loaded) -> Option<Problem> {
    let kept: HashSet<_> = new.config.services.iter().map(|service| &service.id).collect();
    let loses_services = old.config.services.iter().any(|service| !kept.contains(&service.id));
    let cut = new.documents.iter().find(|document| {
        let was = old.documents.iter().find(|was| was.path == document.path);
        loses_services && was.is_some_and(|was| is_cut_off(&was.text, &document.text))
    })?;
    Some(Problem {
        line: Some(cut.text.lines().count()),
        column: Some(1),
        ..Problem::of_file(
            &cut.path,
            "the file looks half-saved: it stops partway through its previous text, and services are missing",
            "save it again, or send SIGHUP if this is what you meant",
        )
    })
}

fn is_cut_off(old: &str, new: &str) -> bool {
    let Some(lost) = old.strip_prefix(new) else { return false };
    let is_mid_line = !new.ends_with('\n') && !lost.starts_with('\n');
    let first_lost =
        lost.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    let begins_service = |line: &str| {
        line.strip_prefix("[services.")
            .and_then(|rest| rest.split_once(']'))
            .is_some_and(|(name, _)| !name.contains('.'))
    };
    first_lost.is_some_and(|line| is_mid_line || !begins_service(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cut_between_whole_services_is_taken_as_meant() {
        let old = "name = \"a\"\n[services.b]\nx = 12\n[services.b.serverless]\n\n# c\n[services.c]\nx = 1\n";
        let cut_before = |text: &str| is_cut_off(old, &old[..old.find(text).unwrap()]);
        assert!(cut_before("2\n") && cut_before("[services.b.serverless]") && cut_before(" c\n"));
        assert!(!cut_before("\n\n# c") && !cut_before("# c") && !cut_before("[services.c]"));
        assert!(!is_cut_off(old, old) && !is_cut_off(old, "name = \"z\"\n"));
    }
}
