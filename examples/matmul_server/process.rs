//! A client process, which the server's process steers by lines on its standard streams.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use clap::ValueEnum;

use crate::common::{Outcome, this_program};
use crate::link::Address;

pub struct Process {
    role: String,
    child: Child,
    output: BufReader<ChildStdout>,
}

pub fn word_for(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().into()
}

impl Process {
    pub fn start(address: &Address, role: &[&str]) -> Outcome<Self> {
        let Address { name, port, polling_port } = address;
        let mut command = this_program()?;
        command.args(role).args([name, &port.to_string(), &polling_port.to_string()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { role: role.join(" "), child, output })
    }

    pub fn tell(&mut self, line: &str) -> Outcome {
        Ok(self.child.stdin.as_mut().expect("it is piped").write_all(format!("{line}\n").as_bytes())?)
    }

    pub fn hear(&mut self) -> Outcome<String> {
        Ok((&mut self.output).lines().next().ok_or_else(|| format!("the client `{}` ended early", self.role))??)
    }

    /// Only for a client that does not use CUDA: under MPS, killing one that does can harm the rest.
    pub fn kill(mut self) -> Outcome {
        Ok(self.child.kill()?)
    }

    /// Closes its input, which ends any pause, and waits for it.
    pub fn finish(mut self) -> Outcome {
        match self.child.wait()? {
            status if status.success() => Ok(()),
            status => Err(format!("the client `{}` failed ({status})", self.role).into()),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.wait();
    }
}

/// In a client: reports that it has got this far, and waits to be told to go on.
pub fn pause() -> Outcome {
    println!("paused");
    Ok(io::stdin().read_line(&mut String::new()).map(drop)?)
}
