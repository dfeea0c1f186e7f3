//! What the example programs share. Each uses a part of it.
#![allow(dead_code)]

use std::process::{Child, Command, ExitCode};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{CudaContext, CudaModule, CudaStream};
use cudarc::nvrtc::{self, CompileOptions};
use warpring::Gpu;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const TIMEOUT: Duration = Duration::from_secs(60);

pub fn exit_code(program: &str, outcome: Outcome) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("{program}: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// This program again, to play another part.
pub fn this_program() -> Outcome<Command> {
    Ok(Command::new(std::env::current_exe()?))
}

pub fn wait_for(mut child: Child, part: &str) -> Outcome {
    match child.wait()? {
        status if status.success() => Ok(()),
        status => Err(format!("the {part} failed ({status})").into()),
    }
}

/// GPU 0, as warpring and cudarc each see it.
pub struct Device {
    pub gpu: Gpu,
    pub stream: Arc<CudaStream>,
}

impl Device {
    /// The error says why the program must use host memory instead.
    pub fn find() -> Outcome<Self> {
        let gpu = Gpu::new(0)?;
        // SAFETY: loading the library runs only its own initialisers.
        if !unsafe { nvrtc::sys::is_culib_present() } {
            return Err("libnvrtc.so was not found; it comes with the CUDA toolkit".into());
        }
        Ok(Self { gpu, stream: CudaContext::new(gpu.ordinal())?.new_stream()? })
    }

    pub fn describe(&self) -> String {
        format!("{}, {}", self.gpu.name(), if self.gpu.is_under_mps() { "under MPS" } else { "time-sliced" })
    }

    /// Such as 90 for sm_90.
    pub fn capability(&self) -> Outcome<i32> {
        let part = |attribute| self.stream.context().attribute(attribute);
        let major = part(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(10 * major + part(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    /// Compiles for this GPU. The source may include `warpring.cuh`, and nothing else.
    pub fn compile(&self, source: &str, options: &[&str]) -> Outcome<Arc<CudaModule>> {
        let capability = self.capability()?;
        // Hopper's own instructions need its own target.
        let target = format!("--gpu-architecture=compute_{capability}{}", if capability == 90 { "a" } else { "" });
        let options = [&target, "--std=c++17"].into_iter().chain(options.iter().copied()).map(String::from).collect();
        let source = source.replace("#include \"warpring.cuh\"", warpring::CUDA_HEADER);
        let ptx = nvrtc::compile_ptx_with_opts(source, CompileOptions { options, ..Default::default() })?;
        Ok(self.stream.context().load_module(ptx)?)
    }
}
