//! Real namespaces and real packets, which need root, `ip` and `nft`, as a node has.
#![allow(clippy::unwrap_used)]

mod rig;

use std::net::UdpSocket;

use aenv_network::Policy;
use rig::{Guest, NODE, OTHER, PRIVATE, PUBLIC, Rig, TIMEOUT, eventually, policy, refused, request};
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE};

const ALL: &str = "0.0.0.0/0";

fn resolves(guest: &Guest, name: &str) -> bool {
    let socket = guest.space.run(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut query = Packet::new_query(7);
    query.questions.push(Question::new(Name::new_unchecked(name), TYPE::A.into(), CLASS::IN.into(), false));
    socket.send_to(&query.build_bytes_vec().unwrap(), "169.254.0.22:53").unwrap();
    let mut buffer = [0; 512];
    let len = socket.recv(&mut buffer).unwrap();
    let reply = Packet::parse(&buffer[..len]).unwrap();
    assert_eq!(reply.rcode() == RCODE::Refused, reply.answers.is_empty());
    !reply.answers.is_empty()
}

#[test]
fn the_internet_is_open_and_the_node_its_neighbours_and_private_ranges_are_not() {
    let rig = Rig::new(&[], &[]);
    let (guest, neighbour) = (rig.guest(&policy(&[ALL], &[])), rig.guest(&Policy::default()));
    for guest in [&guest, &neighbour] {
        assert_eq!(guest.space.get(PUBLIC, "a.test").unwrap(), format!("{PUBLIC} from {NODE}"));
        assert!(resolves(guest, "a.test"));
    }
    let link = guest.uplink.address();
    let host_end = std::net::Ipv4Addr::from_bits(link.to_bits() - 1).to_string();
    for closed in PRIVATE.into_iter().chain([NODE, &host_end]) {
        assert!(rig.node.reaches(closed) && !guest.space.reaches(closed), "{closed}");
    }
    assert!(!guest.space.reaches(&neighbour.uplink.address().to_string()));

    // A port that the node publishes, as Docker would, and an address that it gains later.
    rig.node.sh(&format!(
        "ip address add 192.0.2.1 dev out
         nft 'add table ip docker; add chain ip docker pre {{ type nat hook prerouting priority dstnat; }}
              add rule ip docker pre ip daddr {NODE} tcp dport 80 dnat to {}'",
        PRIVATE[3]
    ));
    assert!(!guest.space.reaches(NODE) && !guest.space.reaches("192.0.2.1"));
}

#[test]
fn the_operator_opens_and_closes_ranges() {
    let rig = Rig::new(&["10.0.0.0/8", "10.1.0.0/16", NODE], &[OTHER]);
    let mut guest = rig.guest(&policy(&[OTHER], &[]));
    assert_eq!(
        [PRIVATE[0], NODE, PRIVATE[1], OTHER].map(|ip| guest.space.reaches(ip)),
        [true, true, false, false]
    );
    assert!(!guest.space.reaches(&rig.guest(&Policy::default()).uplink.address().to_string()));
    guest.uplink.set_policy(&policy(&["private.test"], &[ALL])).unwrap();
    assert!(!guest.space.reaches(PRIVATE[0]) && guest.space.get(PRIVATE[0], "private.test").is_some());
}

#[test]
fn address_rules_apply_at_once_and_to_open_connections() {
    let rig = Rig::new(&[], &[]);
    let mut guest = rig.guest(&Policy::default());
    let mut open = guest.space.dial(PUBLIC).unwrap();
    let long: Vec<String> = (0..4095).map(|i| format!("198.{}.{}.10", 40 + i / 256, i % 256)).collect();
    let long: Vec<&str> = long.iter().map(String::as_str).collect();
    for (allow, deny, reached, looks_up) in [
        (&[][..], &[OTHER][..], [true, false], true),
        (&[], &long, [true, false], true),
        (&["203.0.113.0/24"], &[ALL, PUBLIC], [true, false], false),
        (&[OTHER], &[ALL], [false, true], false),
        (&[], &["203.0.113.8/30"], [false, true], true),
        (&[], &[ALL], [false, false], false),
    ] {
        guest.uplink.set_policy(&policy(allow, deny)).unwrap();
        assert_eq!([PUBLIC, OTHER].map(|ip| guest.space.reaches(ip)), reached, "{allow:?}");
        assert_eq!(resolves(&guest, "a.test"), looks_up);
        assert_eq!(refused(request(&mut open, "a.test")).is_some(), reached[0]);
    }
}

#[test]
fn domains_are_allowed_by_name_and_never_by_address() {
    let rig = Rig::new(&[], &[]);
    let mut guest = rig.guest(&policy(&["a.test", "*.wild.test"], &[ALL]));
    assert!(
        resolves(&guest, "a.test") && resolves(&guest, "x.wild.test") && !resolves(&guest, "secret.test")
    );
    let answer = Some(format!("{PUBLIC} from {NODE}"));
    assert_eq!(guest.space.get(PUBLIC, "x.wild.test"), answer);
    assert_eq!(guest.space.get(OTHER, "a.test"), answer, "the name decides where it goes");
    for name in ["secret.test", "wild.test", PUBLIC, "node.wild.test", "private.wild.test"] {
        assert_eq!(guest.space.get(PUBLIC, name), None, "{name}");
    }
    assert!(!rig.lookups.lock().unwrap().contains(&"secret.test".to_owned()));

    let mut open = guest.space.dial(PUBLIC).unwrap();
    request(&mut open, "a.test").unwrap();
    guest.uplink.set_policy(&policy(&["a.test"], &[ALL])).unwrap();
    request(&mut open, "a.test").unwrap();
    guest.uplink.set_policy(&policy(&["b.test"], &[ALL])).unwrap();
    assert_eq!(refused(request(&mut open, "a.test")), None);
}

#[test]
fn forged_sources_and_ipv6_go_nowhere() {
    let rig = Rig::new(&[], &[]);
    let (guest, neighbour) = (rig.guest(&Policy::default()), rig.guest(&Policy::default()));
    let server = rig.world.run(|| UdpSocket::bind("[::]:9").unwrap());
    server.set_read_timeout(Some(TIMEOUT)).unwrap();
    rig.world.sh("ip address add 2001:db8:1::2/64 dev in nodad");
    rig.node
        .sh("ip address add 2001:db8:1::1/64 dev out nodad; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
    let forged = [NODE.to_owned(), neighbour.uplink.address().to_string(), "192.0.2.77".into()];
    guest.space.sh(&format!(
        "for ip in {}; do ip address add $ip dev eth0; done
         ip address add 2001:db8:2::2/64 dev eth0 nodad
         ip neighbour add 2001:db8:2::1 lladdr 02:ae:00:00:00:01 dev eth0
         ip -6 route add default via 2001:db8:2::1",
        forged.join(" ")
    ));
    let send = |from: &str, to: &str, text: &[u8]| {
        guest.space.run(|| UdpSocket::bind((from, 0)).unwrap().send_to(text, (to, 9)).unwrap());
    };
    // First, so that every neighbour is known and the rest cannot be held up.
    assert!(guest.space.reaches(PUBLIC));
    forged.iter().for_each(|source| send(source, PUBLIC, b"forged"));
    send("2001:db8:2::2", "2001:db8:1::2", b"six");
    send("169.254.0.21", PUBLIC, b"honest");
    let mut first = [0; 16];
    let len = server.recv(&mut first).unwrap();
    assert_eq!(&first[..len], b"honest");
}

#[test]
fn a_connection_from_before_a_restore_is_reset() {
    let rig = Rig::new(&[], &[]);
    let guest = rig.guest(&Policy::default());
    let mut open = guest.space.dial(PUBLIC).unwrap();
    request(&mut open, "a.test").unwrap();
    let guest = rig.restore(guest);
    assert_eq!(request(&mut open, "a.test").unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    assert!(guest.space.reaches(PUBLIC));
}

#[test]
fn works_beside_a_firewall_that_drops_and_is_reloaded_and_leaves_nothing() {
    let rig = Rig::new(&[], &[]);
    let guest = rig.guest(&Policy::default());
    let listed = rig.node.sh(&format!(
        "rules='flush ruleset; add table ip filter
                add chain ip filter FORWARD {{ type filter hook forward priority filter; policy drop; }}
                add rule ip filter FORWARD ip daddr {OTHER} reject'
         unshare --net sh -c \"nft '$rules'; nft list ruleset\"; nft \"$rules\""
    ));
    eventually(|| rig.node.sh("nft list chain ip filter FORWARD").contains("aenv"));
    assert_eq!([PUBLIC, OTHER, NODE].map(|ip| guest.space.reaches(ip)), [true, false, false]);

    let Rig { network, node, .. } = rig;
    drop((guest, network));
    assert_eq!(node.sh("nft list ruleset"), listed);
    eventually(|| !node.sh("ip link").contains("aenv"));
}
