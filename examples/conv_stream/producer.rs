//! The producer process. It writes each frame straight into its slot.

use warpring::{Channel, Consumer, Error, RingSpec};

use crate::common::{Device, Outcome, TIMEOUT};
use crate::ends::Sender;
use crate::errand::Errand;
use crate::feed::Order;
use crate::frames::{self, Painter};

pub fn serve_from_cpu(name: &str) -> Outcome {
    let (mut tx, mut orders) = Channel::open(name, RingSpec::new(), TIMEOUT)?.split();
    while let Some(order) = next_order(&mut orders)? {
        for message in order.first..order.end {
            let mut slot = tx.reserve(order.batch().header()?.with_tag(message), TIMEOUT)?;
            if message != order.stale {
                frames::paint(message, 0, bytemuck::cast_slice_mut(&mut slot));
            }
            slot.publish()?;
        }
    }
    Ok(())
}

pub fn serve_from_gpu(name: &str, device: &Device) -> Outcome {
    let painter = Painter::new(device)?;
    let (tx, mut orders) = Channel::open(name, RingSpec::new(), TIMEOUT)?.split();
    let mut tx = Sender::new(device, tx)?;
    // A kernel's first launch would stall behind a wait.
    painter.skip(Errand::NONE)?;
    while let Some(order) = next_order(&mut orders)? {
        let (batch, pass) = (order.batch(), order.first..order.end);
        for message in pass.clone() {
            tx.send(batch, &pass, message, |slot, errand| {
                if message == order.stale {
                    return painter.skip(errand);
                }
                // SAFETY: the slot has room for the batch, and is ours during this work.
                unsafe { painter.paint(message, batch, slot, errand) }
            })?;
        }
        device.stream.synchronize()?;
        tx.check()?;
    }
    Ok(())
}

fn next_order(orders: &mut Consumer) -> Outcome<Option<Order>> {
    loop {
        match orders.recv(TIMEOUT) {
            Ok(bytes) => return Ok(Some(bytemuck::pod_read_unaligned(&bytes))),
            Err(Error::Closed { .. }) => return Ok(None),
            // The consumer may take long over its checks. Its death is another error.
            Err(Error::TimedOut { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
