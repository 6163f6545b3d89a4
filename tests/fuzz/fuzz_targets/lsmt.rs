//! Layers and their stacks.
#![no_main]

aenv_fuzz::target!(aenv_fuzz::lsmt::LAYERS);
