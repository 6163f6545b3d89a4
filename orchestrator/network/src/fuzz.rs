//! Fuzzing harnesses for what a guest sends to the name server, and for policies. None sends anything.
#![allow(clippy::unwrap_used)]

use aenv_fuzz_kit::{Harness, allocating_at_most, texts};
use ipnet::IpNet;
use simple_dns::{CLASS, Packet, Question, RCODE, TYPE};

use crate::Policy;
use crate::dns::{refusal, screen};
use crate::ranges::parse_any;

/// A query passes only if its very bytes ask one plain question about an allowed name.
pub const QUERIES: Harness = Harness { seeds: queries, run: query };
/// The first line allows, and the second denies. Addresses are judged as the lists say.
pub const POLICIES: Harness = Harness {
    seeds: || {
        texts(&["192.0.2.9/25,a.test,*.b.test\n0.0.0.0/1,128.0.0.0/1", "::ffff:192.0.2.7\n192.0.2.0/24,::/0"])
    },
    run: policy,
};

fn queries() -> Vec<Vec<u8>> {
    let query = |name| {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(
            simple_dns::Name::new_unchecked(name),
            TYPE::A.into(),
            CLASS::IN.into(),
            false,
        ));
        query.build_bytes_vec().unwrap()
    };
    let mut with_options =
        [&query("a.Allowed.test"), &b"\0\0\x29\x04\xD0\0\0\0\0\0\x06\0\x0A\0\x02ab"[..]].concat();
    with_options[11] = 1;
    vec![query("a.allowed.test"), query("other.test"), with_options]
}

fn query(input: &[u8]) -> bool {
    let (input, policy) =
        (&input[..input.len().min(1232)], Policy::new(false, &["*.allowed.test".into()], &[], &[]));
    let Some((packet, is_allowed)) = allocating_at_most(1 << 20, || screen(input, &policy.unwrap())) else {
        return false;
    };
    if is_allowed {
        assert!(input[2] & 0xF8 == 0 && input[4..6] == [0, 1]);
        let (mut labels, mut at) = (Vec::new(), 12);
        while input[at] != 0 {
            at = match usize::from(input[at]) {
                pointer @ 0xC0.. => (pointer & 0x3F) << 8 | usize::from(input[at + 1]),
                len => {
                    labels.push(input[at + 1..][..len].to_ascii_lowercase());
                    at + 1 + len
                }
            };
        }
        assert!(labels.ends_with(&[b"allowed".into(), b"test".into()]));
    }
    if let Some(answer) = refusal(packet, RCODE::Refused) {
        assert!(answer[..2] == input[..2] && Packet::parse(&answer).unwrap().rcode() == RCODE::Refused);
    }
    true
}

fn policy(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (allow, deny) = text.split_once('\n').unwrap_or(("", &text));
    let [allow, deny] =
        [allow, deny].map(|line| Vec::from_iter(line.split_terminator(',').map(String::from)));
    let Ok(policy) = Policy::new(true, &allow, &deny, &[]) else { return false };
    let [allowed, denied] = [allow, deny].map(|entries| {
        let ranges = entries.iter().filter_map(|entry| parse_any(entry.trim()));
        Vec::from_iter(
            ranges.filter_map(|range| if let IpNet::V4(range) = range { Some(range) } else { None }),
        )
    });
    for range in allowed.iter().chain(&denied) {
        let (first, last) = (range.network().to_bits(), range.broadcast().to_bits());
        for address in
            [first.wrapping_sub(1), first, last, last.wrapping_add(1)].map(std::net::Ipv4Addr::from_bits)
        {
            let [is_allowed, is_denied] =
                [&allowed, &denied].map(|list| list.iter().any(|net| net.contains(&address)));
            assert_eq!(policy.denies(address), is_denied && !is_allowed, "{address}");
        }
    }
    true
}

#[test]
fn seeded_egress() {
    aenv_fuzz_kit::target(&[(QUERIES, 3000), (POLICIES, 3000)]);
}
