//! This is a bar chart in SVG, legible on a light or a dark page.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;

const GROUP_WIDTH: usize = 370;
const NAME_WIDTH: usize = 66;
const LONGEST: f64 = 250.0;
const ROW: usize = 15;
/// A group has a title, up to four bars and a gap.
const GROUP_HEIGHT: usize = 6 * ROW;

/// Each group has a title, and figures with their names. Those are drawn as shares of the group's highest, and the
/// first in colour.
pub fn write(file: &Path, groups: &[(&str, Vec<(&str, f64)>)]) -> Result<()> {
    let mut body = String::new();
    writeln!(
        body,
        r#"<text y="14" font-weight="bold">Requests per CPU-second, as a share of the best</text>"#
    )?;
    for (index, (title, bars)) in groups.iter().enumerate() {
        let (left, top) = (index % 2 * GROUP_WIDTH, index / 2 * GROUP_HEIGHT + 2 * ROW);
        let best = bars.iter().map(|(_, figure)| *figure).fold(f64::MIN, f64::max);
        writeln!(body, r#"<g transform="translate({left} {top})">"#)?;
        writeln!(body, r#"<text y="10" font-weight="bold">{title}</text>"#)?;
        for (number, (name, figure)) in bars.iter().enumerate() {
            let share = figure / best;
            let y = (number + 1) * ROW;
            let line = y + 10;
            let width = share * LONGEST;
            let colour = if number == 0 { "#e8710a" } else { "#98a2ad" };
            writeln!(body, r#"<text y="{line}">{name}</text>"#)?;
            writeln!(
                body,
                r#"<rect x="{NAME_WIDTH}" y="{y}" width="{width:.0}" height="12" fill="{colour}"/>"#
            )?;
            let x = NAME_WIDTH as f64 + width + 6.0;
            writeln!(body, r#"<text x="{x:.0}" y="{line}">{share:.2}</text>"#)?;
        }
        writeln!(body, "</g>")?;
    }
    let (width, height) = (2 * GROUP_WIDTH, groups.len().div_ceil(2) * GROUP_HEIGHT + 2 * ROW);
    let style = r##"font-family="sans-serif" font-size="12" fill="#76808a""##;
    Ok(std::fs::write(
        file,
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" {style}>\n{body}</svg>\n"
        ),
    )?)
}
