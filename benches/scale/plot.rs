//! The cost of an import at each size, as bars.

use crate::{
    meter::{CPU, PEAK, REQUESTS, SECONDS},
    options::Contender,
    report::Report,
    workloads::IMPORT,
};

const COLOURS: [&str; 3] = ["#0072b2", "#d55e00", "#999999"];
const ROW_HEIGHT: usize = 20;
const LONGEST_BAR: f64 = 400.0;

pub fn svg(report: &Report) -> String {
    let mut rows = Vec::new();
    for (clusters, figure) in report.sizes().into_iter().flat_map(|n| [SECONDS, CPU, PEAK, REQUESTS].map(|it| (n, it)))
    {
        let spreads = Contender::ALL.map(|contender| report.spread(clusters, (contender, IMPORT, figure)));
        let Some(most) = spreads.iter().flatten().map(|spread| spread.median()).reduce(f64::max) else { continue };
        rows.push(format!(r#"<text x="10" y="14" font-weight="bold">Importing {clusters} clusters: {figure}</text>"#));
        for ((contender, colour), spread) in Contender::ALL.iter().zip(COLOURS).zip(spreads) {
            let Some(spread) = spread else { continue };
            let (name, text, width) = (contender.name(), spread.text(), LONGEST_BAR * spread.median() / most.max(0.01));
            let bar = format!(r#"<rect x="80" y="2" width="{width:.0}" height="15" fill="{colour}"/>"#);
            rows.push(format!(
                r#"<text x="10" y="14">{name}</text>{bar}<text x="{:.0}" y="14">{text}</text>"#,
                width + 86.0
            ));
        }
        rows.push(String::new());
    }
    let place = |(at, row)| format!("<g transform=\"translate(0 {})\">{row}</g>\n", 10 + at * ROW_HEIGHT);
    let (height, body) = (10 + rows.len() * ROW_HEIGHT, rows.iter().enumerate().map(place).collect::<String>());
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"660\" height=\"{height}\" font-family=\"sans-serif\" \
         font-size=\"13\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
    )
}
