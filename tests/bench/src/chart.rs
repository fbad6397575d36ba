//! A bar chart in SVG.

/// The first `baselines` bars are grey.
pub fn draw(bars: &[(String, f64)], baselines: usize) -> String {
    let longest = bars.iter().map(|(_, ms)| *ms).fold(0.0, f64::max);
    let bar = |(index, (name, ms)): (usize, &(String, f64))| {
        let (y, width) = (44 + 26 * index, 380.0 * ms / longest);
        let colour = if index < baselines {
            "#9aa0a6"
        } else {
            "#1a6fb5"
        };
        format!(
            r#"<g transform="translate(220 {y})"><text x="-8" y="14" text-anchor="end">{name}</text><rect width="{width:.0}" height="19" fill="{colour}"/><text x="{:.0}" y="14">{ms:.2}</text></g>"#,
            width + 6.0
        )
    };
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/><text x="12" y="24" font-weight="bold">Median milliseconds to run /bin/true</text>
{}
</svg>
"##,
        52 + 26 * bars.len(),
        bars.iter()
            .enumerate()
            .map(bar)
            .collect::<Vec<_>>()
            .join("\n")
    )
}
