//! Images' layers made into ext4.
#![no_main]

aenv_fuzz::target!(aenv_fuzz::ext4::IMAGES);
