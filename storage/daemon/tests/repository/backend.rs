//! What a repository counts on in its back end.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use aenv_common::in_parallel;

use crate::common::noise;
use crate::{Place, keys};

pub fn objects_are_written_read_and_listed_whole(place: &Place) {
    let repository = place.fresh();
    let backend = repository.backend();
    let missing = [backend.get("a/b").err(), backend.get_range("a/b", 0..1).err(), backend.size("a/b").err()];
    assert_eq!(missing.map(|error| error.unwrap().kind()), [ErrorKind::NotFound; 3]);
    backend.delete("a/b").unwrap();

    assert!(backend.put_if("a/b", b"one", None).unwrap() && !backend.put_if("a/b", b"two", None).unwrap());
    let first = backend.get("a/b").unwrap();
    let won = in_parallel(0..8u8, 8, |writer| backend.put_if("a/b", &[writer], Some(&first.tag))).unwrap();
    backend.delete_if("a/b", &first.tag).unwrap();
    let second = backend.get("a/b").unwrap();
    assert_eq!((won.iter().filter(|won| **won).count(), won[usize::from(second.bytes[0])]), (1, true));
    backend.delete_if("a/b", &second.tag).unwrap();
    assert!(keys(backend, "a/").is_empty());

    // Three parts.
    let (large, mut file) = (noise(1, 17 << 10), tempfile::tempfile().unwrap());
    file.write_all(&large).unwrap();
    backend.put_file("layers/large", &file).unwrap();
    backend.clear_unfinished(Duration::ZERO).unwrap();
    let size = backend.size("layers/large").unwrap();
    assert!(backend.get_range("layers/large", 5..size).unwrap() == large[5..]);
    for past_the_end in [size - 1..size + 1, size..size + 1] {
        assert_eq!(
            backend.get_range("layers/large", past_the_end).unwrap_err().kind(),
            ErrorKind::InvalidData
        );
    }

    // Two pages.
    let many: Vec<_> = (0..1010).map(|i| format!("many/{}/{i:04}", i / 600)).collect();
    in_parallel(&many, 8, |key| backend.put(key, &[])).unwrap();
    backend.put("many-more", b"x").unwrap();
    assert_eq!(keys(backend, "many/"), many);
}
