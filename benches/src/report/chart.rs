//! The SVG chart: one bar chart per headline, showing the row with the lowest lead.

use std::fmt::{self, Write};

use super::format_value;
use crate::{
    results::{HeadlineResult, Summary},
    row::BASELINE,
};

const COLUMN_COUNT: usize = 3;
const MARGIN: usize = 20;
const PANEL_WIDTH: usize = 310;
const HEADER_HEIGHT: usize = 38;
const LINE_HEIGHT: usize = 17;
const LABEL_WIDTH: usize = 128;
const MAX_BAR_WIDTH: f64 = 115.0;

const STYLE: &str = "text{font-family:sans-serif;font-size:12px;fill:#57606a}\
    .title{font-size:13px;font-weight:bold;fill:#1f2328}.unit{font-size:11px}\
    .handbell{font-weight:bold;fill:#1f2328}";

pub fn draw_chart(headlines: &[HeadlineResult], environment: &str) -> Result<String, fmt::Error> {
    let (mut body, mut y) = (String::new(), MARGIN);
    for panels in headlines.chunks(COLUMN_COUNT) {
        let mut max_bar_count = 0;
        for (column, headline) in panels.iter().enumerate() {
            let x = MARGIN + column * PANEL_WIDTH;
            writeln!(body, r#"<g transform="translate({x} {y})">"#)?;
            draw_panel(&mut body, headline)?;
            writeln!(body, "</g>")?;
            max_bar_count = max_bar_count.max(headline.lowest.result.summaries.len());
        }
        y += HEADER_HEIGHT + LINE_HEIGHT * max_bar_count + MARGIN;
    }

    let (width, height) = (2 * MARGIN + COLUMN_COUNT * PANEL_WIDTH, y + LINE_HEIGHT + MARGIN);
    let (environment, second_line_y) = (escape_xml(environment), y + LINE_HEIGHT);
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img">
<title>handbell compared with other runtimes</title>
<style>{STYLE}</style>
<rect width="{width}" height="{height}" rx="8" fill="#fff"/>
{body}<text x="{MARGIN}" y="{y}">Lower is better. Each panel shows the row with handbell's lowest lead, on its own linear scale from zero.</text>
<text x="{MARGIN}" y="{second_line_y}">{environment}</text>
</svg>
"##
    ))
}

fn draw_panel(svg: &mut String, headline: &HeadlineResult) -> fmt::Result {
    let result = headline.lowest.result;
    let mut summaries: Vec<_> = result.summaries.iter().collect();
    summaries.sort_by(|a, b| a.median.total_cmp(&b.median));
    let max_median = summaries[summaries.len() - 1].median;
    let variant_count = summaries.iter().filter(|summary| summary.is_handbell()).count();

    writeln!(svg, r#"<text class="title" y="12">{}</text>"#, escape_xml(headline.title))?;
    writeln!(
        svg,
        r#"<text class="unit" y="28">{}, {}</text>"#,
        result.row.unit.label, result.row.id
    )?;
    for (index, summary @ &Summary { name, median, .. }) in summaries.into_iter().enumerate() {
        let (label, class, color) = match name {
            BASELINE => (BASELINE, "peer", "#d8dee4"),
            _ if !summary.is_handbell() => (name, "peer", "#8c959f"),
            _ if variant_count == 1 => ("handbell", "handbell", "#c77700"),
            _ => (name, "handbell", "#c77700"),
        };
        let top = HEADER_HEIGHT + index * LINE_HEIGHT;
        let width = (MAX_BAR_WIDTH * median / max_median).max(1.0);
        let (text_y, value_x) = (top + 10, LABEL_WIDTH as f64 + width + 5.0);
        let value = format_value(median);
        writeln!(
            svg,
            r#"<text class="{class}" y="{text_y}">{label}</text>
<rect x="{LABEL_WIDTH}" y="{top}" width="{width:.1}" height="12" fill="{color}"/>
<text class="{class}" x="{value_x:.1}" y="{text_y}">{value}</text>"#
        )?;
    }
    Ok(())
}

fn escape_xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
