//! Edge-triggered interrupt lines.
//!
//! They are raised by a direct call to KVM. An irqfd would hand an I/O APIC line to a kernel worker,
//! which is slower, and would leave a moment in which a capture finds the interrupt nowhere.

use std::convert::Infallible;
use std::sync::Arc;

use kvm_ioctls::VmFd;

/// One interrupt line.
#[derive(Clone)]
pub struct Line(Arc<dyn Fn() + Send + Sync>);

impl Line {
    pub fn new(pulse: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(pulse))
    }

    pub fn pulse(&self) {
        (self.0)();
    }
}

impl vm_superio::Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.pulse();
        Ok(())
    }
}

/// A machine's interrupt lines.
#[derive(Clone)]
pub struct Lines(Arc<VmFd>);

impl Lines {
    pub fn new(vm: Arc<VmFd>) -> Self {
        Self(vm)
    }

    pub fn get(&self, number: u32) -> Line {
        let vm = self.0.clone();
        // KVM refuses only a machine without interrupt controllers.
        Line::new(move || {
            let _ = vm.set_irq_line(number, true).and_then(|()| vm.set_irq_line(number, false));
        })
    }
}
