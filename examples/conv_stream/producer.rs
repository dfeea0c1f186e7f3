//! The producer process. It writes each frame straight into its slot.

use warpring::{Channel, Consumer, Error, RingSpec};

use crate::common::{Device, Outcome, TIMEOUT};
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
    let mut tx = tx.for_streams(&device.gpu)?;
    while let Some(order) = next_order(&mut orders)? {
        for message in order.first..order.end {
            let slot = tx.reserve(&device.stream, order.batch().header()?.with_tag(message))?;
            if message != order.stale {
                // SAFETY: the slot was reserved for this batch, on the painter's stream.
                unsafe { painter.paint(message, order.batch(), slot.address()) }?;
            }
            slot.publish()?;
        }
        tx.synchronize()?;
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
