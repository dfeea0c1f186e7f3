//! Has Ctrl-C say whom the process waits for, even while its main thread is blocked in the CUDA driver.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use nix::libc;
use warpring::bindings::ask_to_explain_waits;

/// Python's, as a rule.
static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

extern "C" fn on_interrupt(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    ask_to_explain_waits();
    let Some(earlier) = EARLIER.get() else { return };
    // SAFETY: it is a function, whose type its flags give.
    unsafe {
        if earlier.sa_flags & libc::SA_SIGINFO == 0 {
            std::mem::transmute::<usize, extern "C" fn(c_int)>(earlier.sa_sigaction)(signal);
        } else {
            type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
            std::mem::transmute::<usize, Handler>(earlier.sa_sigaction)(signal, info, context);
        }
    }
}

/// Listens beside the handler that SIGINT has, if it has one. It does so once, since a later handler may call ours.
pub fn overhear() {
    // SAFETY: zeros are a valid action, and both calls get valid pointers. Our handler only stores a flag.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &mut action);
        if ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) && EARLIER.set(action).is_ok() {
            (action.sa_sigaction, action.sa_flags) =
                (on_interrupt as *const () as usize, action.sa_flags | libc::SA_SIGINFO);
            libc::sigaction(libc::SIGINT, &action, std::ptr::null_mut());
        }
    }
}
