//! A path that a route has passed on takes the same route again, and is then passed on as it is.
#![no_main]

use rouse_shared::route::{Request, Route, RouteEditor};

struct Get<'a>(&'a [u8]);

impl Request for Get<'_> {
    fn method(&self) -> &str {
        "GET"
    }

    fn path(&self) -> &[u8] {
        self.0
    }

    fn header_values<'a>(&'a self, _: &str) -> impl Iterator<Item = &'a [u8]> {
        std::iter::empty()
    }
}

libfuzzer_sys::fuzz_target!(|rest: &[u8]| {
    let routes = ["", "/a", "/a/b", "/c%2Fd"]
        .map(|prefix| Route { prefix: prefix.into(), ..Route::of_host("h") });
    let mut editor = RouteEditor::default();
    let Ok(holder) = "a/b".parse() else { return };
    editor.change(&holder, &(), [], &routes);
    let table = editor.commit().unwrap_or_default();
    let sent = [b"/", rest].concat();
    if let Ok(Some(first)) = table.find("h", &Get(&sent)) {
        let again = table.find("h", &Get(first.path.as_ref().unwrap_or(&sent)));
        let again = again.map(|found| found.map(|found| (&found.rule.route, found.path)));
        assert_eq!(again, Ok(Some((&first.rule.route, None))));
    }
});
