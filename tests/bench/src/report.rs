//! A row's figures, as a line of a table or of JSON.

use serde_json::json;

use crate::Options;
use crate::row::{Against, Row, Target};
use crate::scenario::Scenario;

/// By nearest rank, so with fewer than 100 samples the 99th percentile is the largest.
pub fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

fn print_columns(cells: [&str; 9]) {
    let [row, unit, ours, ours_p99, other, other_p99, ratio, target, note] = cells;
    println!(
        "{row:<24}{unit:<9}{ours:>9}{ours_p99:>9}{other:>10}{other_p99:>9}{ratio:>7}  {target:<16}{note}"
    );
}

pub fn print_heading() {
    print_columns(["row", "unit", "ours", "p99", "other", "p99", "ratio", "target", "host; other"]);
}

pub fn print_row(row: &Row, samples: &[Vec<f64>; 2], options: &Options) {
    print_in(row.scenario.unit(), row, samples, options);
}

pub fn print_in(unit: &str, row: &Row, [ours, other]: &[Vec<f64>; 2], options: &Options) {
    let (median, other_median) = (percentile(ours, 50), percentile(other, 50));
    let ratio = median.zip(other_median).map(|(ours, other)| ours / other).filter(|ratio| !ratio.is_nan());
    let (target, is_met) = match row.target {
        Target::RatioAtMost(bound) => (Some(bound), ratio.map(|ratio| ratio <= bound)),
        Target::AtMost(bound) => (Some(bound), median.map(|value| value <= bound)),
        Target::AtLeast(bound) => (Some(bound), median.map(|value| value >= bound)),
        Target::Reported => (None, None),
    };
    let host = match row.scenario {
        Scenario::Cluster(_) => "simulated",
        _ if options.emulated => "emulated",
        _ => "native",
    };
    let (key, label) = match row.against {
        Against::Baseline(label, _) => ("baseline", label),
        _ => ("firecracker", if other.is_empty() { "none" } else { "Firecracker" }),
    };
    if options.json {
        let mut line = json!({
            "row": row.name, "unit": unit, "host": host, "samples": ours.len(),
            "ours": median, "ours_p99": percentile(ours, 99), "firecracker": null,
            "ratio": ratio, "target": target, "met": is_met,
        });
        line[key] = json!(other_median);
        line[format!("{key}_p99")] = json!(percentile(other, 99));
        return println!("{line}");
    }
    let cell = |value: Option<f64>, digits| value.map_or("-".into(), |value| format!("{value:.digits$}"));
    let verdict = is_met.map_or("", |is_met| if is_met { " met" } else { " MISSED" });
    print_columns([
        row.name,
        unit,
        &cell(median, 2),
        &cell(percentile(ours, 99), 2),
        &cell(other_median, 2),
        &cell(percentile(other, 99), 2),
        &cell(ratio, 3),
        &(cell(target, 2) + verdict),
        &format!("{host}; {label}"),
    ]);
}

#[cfg(test)]
mod tests {
    #[test]
    fn percentiles_go_by_nearest_rank() {
        let hundreds: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!([50, 99].map(|percent| super::percentile(&hundreds, percent)), [Some(100.0), Some(198.0)]);
        assert_eq!(
            [50, 99].map(|percent| super::percentile(&[3.0, 1.0, 2.0], percent)),
            [Some(2.0), Some(3.0)]
        );
        assert_eq!(super::percentile(&[], 50), None);
    }
}
