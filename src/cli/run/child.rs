//! Running a program so that whoever started us sees no difference: it gets our signals, and we end as it did.

use std::ffi::{c_int, c_void};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, sigaction};

const PASSED_ON: [Signal; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGCONT];

static CHILD: AtomicI32 = AtomicI32::new(0);

extern "C" fn pass(signal: c_int, details: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel gives the details, and both calls are safe in a handler.
    unsafe {
        // A terminal's keys reach the child too, but its hang-up only the leader of the session.
        let is_from_keys = (*details).si_code == libc::SI_KERNEL && [libc::SIGINT, libc::SIGQUIT].contains(&signal);
        if let (child @ 1.., false) = (CHILD.load(SeqCst), is_from_keys) {
            libc::kill(child, signal);
        }
    }
}

pub(super) fn run(mut command: Command) -> std::io::Result<ExitStatus> {
    let mask = SigSet::from_iter(PASSED_ON).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let prepare = move || Ok(nix::sys::prctl::set_pdeathsig(SIGKILL).and(mask.thread_set_mask())?);
    // SAFETY: it makes only system calls.
    let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
    CHILD.store(child.id() as i32, SeqCst);
    // Only now, so that the child ignores those that we did.
    let action = SigAction::new(SigHandler::SigAction(pass), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler makes one system call.
    PASSED_ON.into_iter().try_for_each(|signal| unsafe { sigaction(signal, &action) }.map(drop))?;
    mask.thread_set_mask()?;
    child.wait().inspect(|_| CHILD.store(0, SeqCst))
}

/// Dies of the child's signal, or else gives its code.
pub(super) fn pass_on(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or(1) as u8 };
    // Our core would take the place of the child's.
    _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    // SAFETY: it installs no handler.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    128 + signal as u8
}
