//! Sets of IPv4 addresses.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};

const fn net(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

/// Closed unless the operator opens them.
pub const PRIVATE: [Ipv4Net; 8] = [
    net(10, 0, 0, 0, 8),
    net(100, 64, 0, 0, 10),
    // Azure's services for its virtual machines, at a public address.
    net(168, 63, 129, 16, 32),
    net(169, 254, 0, 0, 16),
    net(172, 16, 0, 0, 12),
    net(192, 0, 0, 0, 24),
    net(192, 168, 0, 0, 16),
    net(198, 18, 0, 0, 15),
];

/// Never a destination: "this network", the loopback, multicast and the reserved rest.
pub const UNROUTABLE: [Ipv4Net; 3] = [net(0, 0, 0, 0, 8), net(127, 0, 0, 0, 8), net(224, 0, 0, 0, 3)];

/// Reads an address or a CIDR range of either family.
pub fn parse_any(text: &str) -> Option<IpNet> {
    let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))?;
    // `::ffff:a.b.c.d` leaves a guest as IPv4.
    Some(match (range.addr().to_canonical(), range) {
        (IpAddr::V4(mapped), IpNet::V6(_)) if range.prefix_len() >= 96 => {
            Ipv4Net::new(mapped, range.prefix_len() - 96).ok()?.into()
        }
        _ => range,
    })
}

/// Reads an IPv4 address or CIDR range, for a node's settings.
pub fn parse_range(text: &str) -> Result<Ipv4Net, String> {
    match parse_any(text.trim()) {
        Some(IpNet::V4(range)) => Ok(range.trunc()),
        Some(IpNet::V6(_)) => Err("sandboxes have no IPv6 route; give an IPv4 range".into()),
        None => Err(format!("{text:?} is not an IPv4 address or CIDR range")),
    }
}

/// Sorted half-open intervals that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    pub fn all() -> Self {
        Self(vec![(0, 1 << 32)])
    }

    pub fn of(nets: impl IntoIterator<Item = Ipv4Net>) -> Self {
        let bounds =
            |net: Ipv4Net| (net.network().to_bits().into(), u64::from(net.broadcast().to_bits()) + 1);
        Self::normalized(nets.into_iter().map(bounds).collect())
    }

    fn normalized(mut intervals: Vec<(u64, u64)>) -> Self {
        intervals.retain(|(start, end)| start < end);
        intervals.sort_unstable();
        intervals.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1;
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        Self(intervals)
    }

    pub fn with(&self, other: &Self) -> Self {
        Self::normalized([&self.0[..], &other.0].concat())
    }

    pub fn without(&self, other: &Self) -> Self {
        self.complement().with(other).complement()
    }

    fn complement(&self) -> Self {
        let starts = [0].into_iter().chain(self.0.iter().map(|interval| interval.1));
        let ends = self.0.iter().map(|interval| interval.0).chain([1 << 32]);
        Self::normalized(starts.zip(ends).collect())
    }

    pub fn contains(&self, address: Ipv4Addr) -> bool {
        let address = u64::from(address.to_bits());
        self.0
            .get(self.0.partition_point(|interval| interval.1 <= address))
            .is_some_and(|next| next.0 <= address)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each interval's first address, and the one after its last, unless there is none.
    pub fn bounds(&self) -> impl Iterator<Item = (u32, Option<u32>)> {
        self.0.iter().map(|&(start, end)| (start as u32, end.try_into().ok()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn nets() -> impl Strategy<Value = Vec<Ipv4Net>> {
        prop::collection::vec(
            (any::<u8>(), 0..=8u8).prop_map(|(first, prefix)| net(first, 0, 0, 0, prefix)),
            0..6,
        )
    }

    proptest! {
        #[test]
        fn agrees_with_lists_of_ranges(a in nets(), b in nets(), c in nets()) {
            let ranges = Ranges::of(a.clone()).without(&Ranges::of(b.clone())).with(&Ranges::of(c.clone()));
            for address in (0..=255).flat_map(|n| [Ipv4Addr::new(n, 0, 0, 0), Ipv4Addr::new(n, 255, 255, 255)]) {
                let within = |nets: &[Ipv4Net]| nets.iter().any(|net| net.contains(&address));
                prop_assert_eq!(ranges.contains(address), within(&a) && !within(&b) || within(&c));
            }
        }
    }
}
