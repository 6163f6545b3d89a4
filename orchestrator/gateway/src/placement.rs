//! Choosing a node. It works from reports that are up to a second old, so a node may still refuse.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_api::{ApiError, ApiResult};
use aenv_cluster::wire::{Hint, hash, mix};
use aenv_cluster::{Cpu, Tag};
use axum::http::StatusCode;

use crate::Cluster;
use crate::remote::{Remote, Report};

/// What a guest that has just been placed is taken to need of memory, and of one processor.
const GUEST_BYTES: f64 = (32 << 20) as f64;
const GUEST_PROCESSORS: f64 = 0.25;
/// Having the layers is worth this much of a node's being free, which is from 0 to 1.
const CACHE_BONUS: f64 = 0.25;
/// Keeps gateways with the same reports from all choosing the same node.
const JITTER: f64 = 0.02;
/// How many nodes that seem full are asked all the same, since room may have come free.
const LONG_SHOTS: usize = 2;

/// How many nodes one request may be taken to.
pub const MOST_ATTEMPTS: usize = 16;

/// How nodes are chosen, among those that have room and can run the guest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    /// By free memory and processors, and by who has the layers.
    Balanced,
    /// In turn.
    RoundRobin,
    /// At random.
    Random,
}

impl std::str::FromStr for Policy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Policy, Self::Err> {
        match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
            "balanced" => Ok(Policy::Balanced),
            "round-robin" => Ok(Policy::RoundRobin),
            "random" => Ok(Policy::Random),
            _ => Err("it is balanced, round-robin or random"),
        }
    }
}

/// What is to be placed, and what has been learned while trying.
#[derive(Default)]
pub struct Need {
    /// The affinity of what it starts from.
    pub source: Option<u64>,
    /// A node that is known to have that.
    pub registration: Option<Tag>,
    /// Requests with the same one try nodes in the same order, on every gateway.
    pub key: Option<u64>,
    /// Whether it stays paused, and so needs no room.
    pub is_paused: bool,
    /// Whether a node that seems full is worth asking.
    pub tries_long_shots: bool,
    pub cpu: Option<Cpu>,
    pub tried: Vec<Tag>,
    pub long_shots: usize,
}

impl Need {
    /// Takes note of a node's refusal, and says whether another might do better.
    pub fn learn(&mut self, node: Tag, hint: Option<&Hint>) -> bool {
        match hint {
            Some(Hint::Unfit(cpu)) => self.cpu = Some(cpu.clone()),
            Some(Hint::Full) => {}
            _ => return false,
        }
        self.tried.push(node);
        true
    }

    fn fits(&self, report: &Report) -> bool {
        self.cpu.as_ref().is_none_or(|cpu| cpu.obstacle_on(&report.status.cpu).is_none())
    }
}

pub struct Placer {
    policy: Policy,
    seed: u64,
    /// How many choices have been made.
    pub turns: AtomicU64,
}

/// From 0 to 1, and the same wherever it is drawn.
fn lot(key: u64, node: Tag) -> f64 {
    mix(key ^ u64::from(node.bits())) as f64 / u64::MAX as f64
}

/// How free a node is: 1 if wholly, and less than 0 if it is overcommitted.
fn freedom(report: &Report) -> f64 {
    let (status, placed) = (&report.status, report.placed.load(Ordering::Relaxed) as f64);
    let memory = (status.available_bytes as f64 - placed * GUEST_BYTES) / status.memory_bytes.max(1) as f64;
    let busy =
        status.cpu_percent as f64 / 100.0 + placed * GUEST_PROCESSORS / status.processors.max(1) as f64;
    (memory + 1.0 - busy) / 2.0
}

impl Placer {
    pub fn new(policy: Policy) -> Placer {
        Placer { policy, seed: RandomState::new().hash_one(0), turns: AtomicU64::new(0) }
    }

    /// The position of the best of `nodes`.
    fn choose(&self, nodes: &[(Tag, Arc<Report>)], need: &mut Need) -> Option<usize> {
        let open =
            (0..nodes.len()).filter(|&at| !need.tried.contains(&nodes[at].0) && need.fits(&nodes[at].1));
        let (mut candidates, full): (Vec<_>, Vec<_>) =
            open.partition(|&at| need.is_paused || need.key.is_some() || nodes[at].1.room() > 0);
        if candidates.is_empty() && need.tries_long_shots && need.long_shots < LONG_SHOTS {
            (candidates, need.long_shots) = (full, need.long_shots + 1);
        }
        let turn = self.turns.fetch_add(1, Ordering::Relaxed);
        let dice = mix(self.seed ^ turn);
        let score = |at: usize| {
            let (tag, report) = &nodes[at];
            let is_cached = need.registration == Some(*tag)
                || need.source.is_some_and(|source| report.cached.contains(&source));
            match (need.key, self.policy) {
                (Some(key), _) => lot(key, *tag),
                (_, Policy::Balanced) => {
                    freedom(report) + CACHE_BONUS * f64::from(is_cached) + JITTER * lot(dice, *tag)
                }
                (_, Policy::RoundRobin) => f64::from(at == candidates[turn as usize % candidates.len()]),
                (_, Policy::Random) => lot(dice, *tag),
            }
        };
        candidates.iter().map(|&at| (score(at), at)).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, at)| at)
    }
}

impl Cluster {
    /// The next node to try. Without one, the error that a client gets.
    pub(crate) fn place(&self, need: &mut Need) -> ApiResult<Arc<Remote>> {
        let all = self.directory.nodes();
        let nodes: Vec<_> = all.values().filter(|node| node.is_taking()).collect();
        let reports: Vec<_> = nodes.iter().map(|node| (node.tag, node.report())).collect();
        if let Some(at) = self.placer.choose(&reports, need) {
            reports[at].1.placed.fetch_add(u64::from(!need.is_paused), Ordering::Relaxed);
            return Ok(nodes[at].clone());
        }
        let obstacle = need
            .cpu
            .as_ref()
            .zip(reports.first())
            .and_then(|(cpu, (_, first))| cpu.obstacle_on(&first.status.cpu));
        Err(match obstacle.filter(|_| !reports.iter().any(|(_, report)| need.fits(report))) {
            Some(why) => ApiError::new(StatusCode::CONFLICT, format!("no node can run it; one says: {why}")),
            None => full(),
        })
    }

    /// How many more guests the nodes other than `but` seem to have room for.
    pub(crate) fn room_beside(&self, but: Tag) -> u64 {
        let nodes = self.directory.nodes();
        nodes
            .values()
            .filter(|node| node.tag != but && node.is_taking())
            .map(|node| node.report().room())
            .sum()
    }

    /// The node that all gateways choose for `subject`, whatever its load. A draining one is the last resort.
    pub(crate) fn primary_of(&self, subject: &str) -> ApiResult<Arc<Remote>> {
        let (nodes, key) = (self.directory.nodes_up(), hash(subject));
        let rank = |node: &Arc<Remote>| {
            let answers = node.presence.borrow().answers;
            lot(key, node.tag) + 2.0 * (f64::from(answers) + f64::from(node.is_taking()))
        };
        let best = nodes.into_iter().max_by(|a, b| rank(a).total_cmp(&rank(b)));
        best.ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the cluster has no node"))
    }

    pub(crate) fn any_node(&self) -> ApiResult<Arc<Remote>> {
        self.primary_of("")
    }
}

/// Harbor waits when it finds "maximum number of concurrent".
pub fn full() -> ApiError {
    ApiError::new(
        StatusCode::TOO_MANY_REQUESTS,
        "the cluster has reached its maximum number of concurrent sandboxes",
    )
}

#[cfg(test)]
mod tests {
    use aenv_cluster::wire::Status;

    use super::*;

    const GIB: u64 = 1 << 30;

    fn node(name: &str, change: impl FnOnce(&mut Report)) -> (Tag, Arc<Report>) {
        let (memory_bytes, available_bytes) = (64 * GIB, 32 * GIB);
        let status =
            Status { room: 1000, memory_bytes, available_bytes, processors: 16, ..Status::default() };
        let mut report = Report { status, ..Report::default() };
        change(&mut report);
        (name.parse().unwrap(), Arc::new(report))
    }

    /// How many of `count` guests each node gets.
    fn shares<const N: usize>(
        policy: Policy,
        nodes: [(Tag, Arc<Report>); N],
        count: usize,
        need: impl Fn() -> Need,
    ) -> [u64; N] {
        let placer = Placer::new(policy);
        for _ in 0..count {
            if let Some(at) = placer.choose(&nodes, &mut need()) {
                nodes[at].1.placed.fetch_add(1, Ordering::Relaxed);
            }
        }
        nodes.map(|(_, report)| report.placed.load(Ordering::Relaxed))
    }

    #[test]
    fn free_memory_idle_processors_and_cached_layers_each_attract() {
        let attractions: [fn(&mut Report); 3] = [
            |report| report.status.available_bytes = 60 * GIB,
            |report| report.status.cpu_percent = 0,
            |report| report.cached = [7].into(),
        ];
        for attraction in attractions {
            let busy = |report: &mut Report| report.status.cpu_percent = 50;
            let better = |report: &mut Report| {
                busy(report);
                attraction(report);
            };
            let need = || Need { source: Some(7), ..Need::default() };
            assert_eq!(
                shares(Policy::Balanced, [node("aaaa", busy), node("bbbb", better)], 10, need),
                [0, 10]
            );
            // A burst does not all go there.
            let [worse, better] =
                shares(Policy::Balanced, [node("aaaa", busy), node("bbbb", better)], 200, need);
            assert!(70 < worse && worse < better, "{worse} and {better}");
        }
    }

    #[test]
    fn every_policy_keeps_to_nodes_that_have_room_and_can_run_it() {
        for policy in [Policy::Balanced, Policy::RoundRobin, Policy::Random] {
            let nodes = [
                node("aaaa", |report| report.status.room = 3),
                node("bbbb", |report| report.status.cpu.is_pvm = true),
                node("cccc", |report| report.status.room = 5),
            ];
            assert_eq!(
                shares(policy, nodes, 50, || Need { cpu: Some(Cpu::default()), ..Need::default() }),
                [3, 0, 5]
            );
        }
    }

    #[test]
    fn round_robin_is_even_and_a_key_always_leads_to_one_node() {
        let nodes = || ["aaaa", "bbbb", "cccc"].map(|name| node(name, |_| ()));
        assert_eq!(shares(Policy::RoundRobin, nodes(), 30, Need::default), [10; 3]);
        assert!(shares(Policy::Random, nodes(), 600, Need::default).iter().all(|share| *share > 100));
        assert!(
            shares(Policy::Random, nodes(), 30, || Need { key: Some(1), ..Need::default() }).contains(&30)
        );
    }
}
