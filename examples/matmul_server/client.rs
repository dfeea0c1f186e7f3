//! A client's side of the protocol.

use crate::common::Outcome;
use crate::engine::Engine;
use crate::link::Link;
use crate::protocol::{Dims, Frame, Kind, MESSAGE_FLOATS};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Weight {
    WasCached,
    WasSent,
}

pub struct Client<E: Engine> {
    pub link: Box<dyn Link<E>>,
}

impl<E: Engine> Client<E> {
    /// `product = a × b`. With a key, `b` is sent only if the server asks for it, and is then kept there.
    pub fn multiply(
        &mut self,
        key: Option<u32>,
        dims: Dims,
        a: &E::Buffer,
        b: &E::Buffer,
        product: &mut E::Buffer,
    ) -> Outcome<Weight> {
        if !(Dims { m: 1, ..dims }).are_valid() {
            return Err(format!("the server takes no weight of {} × {}", dims.k, dims.n).into());
        }
        // Rows are independent, so those that do not fit one message go in the next.
        let batch_rows = MESSAGE_FLOATS / dims.k.max(dims.n);
        let mut weight = Weight::WasCached;
        for row in (0..dims.m).step_by(batch_rows) {
            let batch = Dims { m: batch_rows.min(dims.m - row), ..dims };
            let mut ask = |kind, key| {
                self.request(Frame::request(kind, key, batch), a, row * dims.k, b)?;
                self.reply(batch, product, row * dims.n)
            };
            let is_answered = match key {
                Some(key) if ask(Kind::Multiply, key)? => continue,
                Some(key) => ask(Kind::Store, key)?,
                None => ask(Kind::Plain, 0)?,
            };
            if !is_answered {
                return Err("the server asked for a weight that it had just been sent".into());
            }
            weight = Weight::WasSent;
        }
        Ok(weight)
    }

    pub fn request(&mut self, request: Frame, a: &E::Buffer, start: usize, b: &E::Buffer) -> Outcome {
        self.link.send(request, a, start)?;
        if request.kind() == Some(Kind::Multiply) {
            return Ok(());
        }
        request.dims().weight_pieces().try_for_each(|(piece, start)| self.link.send(piece, b, start))
    }

    /// True for a product, and false if the server needs the weight.
    pub fn reply(&mut self, dims: Dims, product: &mut E::Buffer, start: usize) -> Outcome<bool> {
        let reply = self.link.expect()?;
        let is_product = reply == Frame::matrix(Kind::Product, dims.m, dims.n);
        if !is_product && reply != Frame::empty(Kind::NeedWeight) {
            return Err(format!("the server answered {dims:?} with {:?} in {reply:?}", reply.kind()).into());
        }
        self.link.take(reply, product, start)?;
        self.link.settle().map(|()| is_product)
    }
}
