//! The manifests of the store, the repository and images; and images' names.
#![no_main]

aenv_fuzz::target!(
    aenv_store::fuzz::MANIFESTS,
    aenv_repo::fuzz::MANIFESTS,
    aenv_fuzz::oci::DOCUMENTS,
    aenv_image::fuzz::REFERENCES
);
