//! The top of a thread's stack. A signal handler may only copy it, so another thread unwinds the copy.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use framehop::{
    CacheNative, ExplicitModuleSectionInfo, MayAllocateDuringUnwind, Module, UnwindRegsNative, Unwinder, UnwinderNative,
};
use nix::libc;

/// Enough for the frames of the C library in which the driver sleeps. Every thread has that much beneath its code.
const WORDS: usize = 128;
const FRAMES: usize = 10;

type Modules = UnwinderNative<&'static [u8], MayAllocateDuringUnwind>;

pub struct Snapshot {
    /// The program counter, the stack and frame pointers, and any link register.
    registers: [AtomicU64; 4],
    stack: [AtomicU64; WORDS],
}

impl Snapshot {
    pub const fn new() -> Self {
        Self { registers: [const { AtomicU64::new(0) }; 4], stack: [const { AtomicU64::new(0) }; WORDS] }
    }

    /// # Safety
    /// `context` is the one that this thread's running signal handler was given.
    pub unsafe fn take(&self, context: *const libc::ucontext_t) {
        // SAFETY: the caller's promise.
        let machine = unsafe { &(*context).uc_mcontext };
        #[cfg(target_arch = "x86_64")]
        let registers =
            [libc::REG_RIP, libc::REG_RSP, libc::REG_RBP, libc::REG_RIP].map(|at| machine.gregs[at as usize] as u64);
        #[cfg(target_arch = "aarch64")]
        let registers = [machine.pc, machine.sp, machine.regs[29], machine.regs[30]];
        self.registers.iter().zip(registers).for_each(|(noted, value)| noted.store(value, Relaxed));
        for (at, noted) in self.stack.iter().enumerate() {
            // SAFETY: it is the interrupted code's own stack.
            noted.store(unsafe { (registers[1] as *const u64).add(at).read_volatile() }, Relaxed);
        }
    }

    /// Where each of the innermost frames is in its code.
    pub fn frames(&self) -> Vec<usize> {
        let [pc, sp, fp, _link] = self.registers.each_ref().map(|register| register.load(Relaxed));
        #[cfg(target_arch = "x86_64")]
        let registers = UnwindRegsNative::new(pc, sp, fp);
        #[cfg(target_arch = "aarch64")]
        let registers =
            UnwindRegsNative::new_with_ptr_auth_mask(framehop::aarch64::PtrAuthMask(u64::MAX >> 16), _link, sp, fp);
        let word = |address: u64| self.stack.get((address.wrapping_sub(sp) / 8) as usize);
        let mut read = |address| word(address).map(|word| word.load(Relaxed)).ok_or(());
        let (mut modules, mut cache) = (Modules::new(), CacheNative::new());
        // SAFETY: `add_module` takes that pointer.
        unsafe { libc::dl_iterate_phdr(Some(add_module), (&raw mut modules).cast()) };
        let mut frames = modules.iter_frames(pc, registers, &mut cache, &mut read);
        std::iter::from_fn(|| frames.next().ok()?).take(FRAMES).map(|frame| frame.address() as usize).collect()
    }
}

/// Its tables are read only for a frame in it, and a library is not unloaded while a thread is there.
unsafe extern "C" fn add_module(info: *mut libc::dl_phdr_info, _: usize, modules: *mut c_void) -> c_int {
    // SAFETY: the loader gives that many headers, and the other pointer is the one from `frames`.
    let (base, headers, modules) = unsafe {
        let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
        ((*info).dlpi_addr, headers, &mut *modules.cast::<Modules>())
    };
    let of_kind =
        |kind| headers.iter().filter(move |header| header.p_type == kind).map(|it| it.p_vaddr..it.p_vaddr + it.p_memsz);
    // SAFETY: each range that it is given lies in a loaded segment.
    let bytes = |range: &std::ops::Range<u64>| unsafe {
        std::slice::from_raw_parts(base.wrapping_add(range.start) as *const u8, (range.end - range.start) as usize)
    };
    let mut add = || {
        let index = of_kind(libc::PT_GNU_EH_FRAME).next()?;
        // Its version, an encoding as four bytes from this place, two more encodings, and where the tables start.
        let &[1, 0x1b, _, _, a, b, c, d] = bytes(&index).first_chunk()? else { return None };
        let start = (index.start + 4).wrapping_add_signed(i32::from_ne_bytes([a, b, c, d]).into());
        let tables = start..of_kind(libc::PT_LOAD).find(|segment| segment.contains(&start))?.end;
        let sections = ExplicitModuleSectionInfo {
            eh_frame: Some(bytes(&tables)),
            eh_frame_svma: Some(tables),
            eh_frame_hdr: Some(bytes(&index)),
            eh_frame_hdr_svma: Some(index),
            ..Default::default()
        };
        let (first, last) = (of_kind(libc::PT_LOAD).next()?, of_kind(libc::PT_LOAD).next_back()?);
        let code = base.wrapping_add(first.start)..base.wrapping_add(last.end);
        modules.add_module(Module::new(String::new(), code, base, sections));
        Some(())
    };
    add();
    0
}
