//! The boots of images that creates name.

use super::*;

async fn with_image() -> (Rig, Size) {
    let rig = Rig::new().await;
    let disk = rig.node.disk_of(&rig.node.snapshots().resolve("base").unwrap()).await.unwrap();
    rig.node.cache_pulled_disk("image".into(), disk, GuestSetup::default()).await.unwrap();
    lock(&rig.host.0).boots = 0;
    (rig, Size::new(2, 512).unwrap())
}

#[tokio::test]
async fn an_image_boots_once_for_all_and_its_boot_goes_with_it() {
    let (rig, size) = with_image().await;
    let (first, second) =
        tokio::join!(rig.node.boot_image("image", size), rig.node.boot_image("image", size));
    let (boot, is_new) = rig.node.boot_image("image", size).await.unwrap();
    assert!(!is_new && [first, second].into_iter().all(|other| Arc::ptr_eq(&other.unwrap().0, &boot)));

    let (template, image) = (boot.record.id.clone(), Some("docker://app".into()));
    let sandbox = rig.create(NewSandbox { template, image, ..new_sandbox() }).await.unwrap();
    assert_eq!((&*sandbox.record().template_id, sandbox.record().size), ("docker://app", size));
    assert_eq!(lock(&rig.host.0).boots, 1);

    rig.node.remove_entries(vec![rig.node.snapshots().resolve("image").unwrap()]).await.unwrap();
    sandbox.kill().await.unwrap();
    rig.assert_only_base_is_left().await;
}

#[tokio::test]
async fn a_boot_outlives_a_restart_but_not_a_new_kernel() {
    let (mut rig, size) = with_image().await;
    rig.node.boot_image("image", size).await.unwrap();
    rig.restart().await;
    assert!(!rig.node.boot_image("image", size).await.unwrap().1);
    fs::write(&rig.config.kernel, "another").unwrap();
    rig.restart().await;
    assert!(rig.node.boot_image("image", size).await.unwrap().1);
}
