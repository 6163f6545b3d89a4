//! The cluster's metrics: the sum of its nodes', and the gateway's own.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::Ordering;

use aenv_api::{ApiResult, Interval, OPEN_METRICS};
use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

use crate::Cluster;
use crate::call::{Answer, Call};
use crate::survey::Survey;

/// The comments that open a family, and its series with their values, in their order.
type Family<'a> = (&'a str, String, Vec<(&'a str, f64)>);

/// The one text in which each series is the sum of those in `texts`, without its end.
fn sum(texts: &[String]) -> String {
    let mut families: Vec<Family> = Vec::new();
    for text in texts {
        let (mut at, mut is_new) = (0, false);
        for line in text.lines().filter(|line| *line != "# EOF") {
            if line.starts_with("# HELP") {
                at = families.iter().position(|(help, ..)| *help == line).unwrap_or(families.len());
                is_new = at == families.len();
                families.extend(is_new.then(|| (line, String::new(), Vec::new())));
            }
            let Some((_, comments, samples)) = families.get_mut(at) else { continue };
            let sample =
                line.rsplit_once(' ').and_then(|(series, value)| Some((series, value.parse::<f64>().ok()?)));
            match sample.filter(|_| !line.starts_with('#')) {
                Some((series, value)) => match samples.iter_mut().find(|(other, _)| *other == series) {
                    Some((_, oldest)) if series == "aenv_upload_lag_seconds" => *oldest = oldest.max(value),
                    Some((_, total)) => *total += value,
                    None => samples.push((series, value)),
                },
                None if is_new => comments.extend([line, "\n"]),
                None => {}
            }
        }
    }
    let memory = |kind: &str| {
        let series = format!("aenv_guest_memory_bytes{{kind=\"{kind}\"}}");
        families
            .iter()
            .flat_map(|(.., samples)| samples)
            .find(|(other, _)| *other == series)
            .map_or(0.0, |sample| sample.1)
    };
    let overcommit = memory("allocated") / (memory("private") + memory("shared")).max(1.0);
    let mut text = String::new();
    for (_, comments, samples) in &families {
        text += comments;
        for &(series, value) in samples {
            let _ = writeln!(
                text,
                "{series} {}",
                if series == "aenv_memory_overcommit_ratio" { overcommit } else { value }
            );
        }
    }
    text
}

impl Cluster {
    pub(crate) async fn metrics_history(&self, call: &Call) -> ApiResult<Response> {
        let (mut survey, mut sums) = (Survey::default(), BTreeMap::<_, Interval>::new());
        let histories = survey.ask_all(self, call, Answer::json::<Vec<Interval>>).await?;
        for interval in histories.into_iter().flat_map(|(_, history)| history) {
            sums.entry(interval.end).and_modify(|sum| sum.add(&interval)).or_insert(interval);
        }
        Ok(survey.respond(Json(Vec::from_iter(sums.into_values()))))
    }

    /// A node that does not answer is left out: an outage is when metrics are needed.
    pub(crate) async fn metrics(&self, call: &Call) -> ApiResult<Response> {
        let nodes = self.directory.nodes_up();
        let answering = nodes.iter().filter(|node| node.presence.borrow().answers);
        let read = answering.map(|node| async { Answer::bytes(node.send(call).await.ok()?).await.ok() });
        let texts = futures_util::future::join_all(read).await.into_iter().flatten();
        let texts: Vec<_> = texts.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).collect();
        let (answering, silent, placements) =
            (texts.len(), nodes.len() - texts.len(), self.placer.turns.load(Ordering::Relaxed));
        let text = format!(
            "{}# HELP aenv_nodes The cluster's members.\n# TYPE aenv_nodes gauge\n\
             aenv_nodes{{state=\"answering\"}} {answering}\naenv_nodes{{state=\"silent\"}} {silent}\n\
             # HELP aenv_placements Times that this gateway has chosen a node.\n# TYPE aenv_placements counter\n\
             aenv_placements_total {placements}\n# EOF\n",
            sum(&texts)
        );
        Ok(([(CONTENT_TYPE, OPEN_METRICS)], text).into_response())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn series_are_added_within_their_families() {
        let text = |a: &str, b| {
            format!("# HELP a A 1\n# TYPE a gauge\n{a}\n# HELP b B\n# TYPE b gauge\nb {b}\n# EOF\n")
        };
        let total = super::sum(&[text("a{k=\"x\"} 1", 2.5), text("a{k=\"y\"} 3\na{k=\"x\"} 4", 1.0)]);
        assert_eq!(total + "# EOF\n", text("a{k=\"x\"} 5\na{k=\"y\"} 3", 3.5));
    }
}
