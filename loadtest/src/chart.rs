//! This is a bar chart in SVG, legible on a light or a dark page.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;

const LEFT: usize = 270;
const LONGEST: f64 = 400.0;
const ROW: usize = 16;

/// Each group has a figure for each name, which is drawn as a share of the group's highest.
pub fn write(file: &Path, names: &[&str], groups: &[(&str, Vec<f64>)]) -> Result<()> {
    let mut body = String::new();
    let mut y = 2 * ROW;
    writeln!(
        body,
        r#"<text y="14" font-weight="bold">Requests per CPU-second, as a share of the best</text>"#
    )?;
    for (title, figures) in groups {
        let best = figures.iter().copied().fold(f64::MIN, f64::max);
        writeln!(body, r#"<text y="{}">{title}</text>"#, y + 11)?;
        for (number, (name, figure)) in names.iter().zip(figures).enumerate() {
            let share = figure / best;
            let line = y + 11;
            let width = share * LONGEST;
            let colour = if number == 0 { "#e8710a" } else { "#98a2ad" };
            writeln!(body, r#"<text x="{}" y="{line}" text-anchor="end">{name}</text>"#, LEFT - 6)?;
            writeln!(
                body,
                r#"<rect x="{LEFT}" y="{y}" width="{width:.0}" height="13" fill="{colour}"/>"#
            )?;
            writeln!(
                body,
                r#"<text x="{:.0}" y="{line}">{share:.2}</text>"#,
                LEFT as f64 + width + 6.0
            )?;
            y += ROW;
        }
        y += ROW / 2;
    }
    let style = r##"font-family="sans-serif" font-size="12" fill="#76808a""##;
    Ok(std::fs::write(
        file,
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"720\" height=\"{y}\" {style}>\n{body}</svg>\n"
        ),
    )?)
}
