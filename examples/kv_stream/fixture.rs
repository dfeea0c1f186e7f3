//! Reads fixture and codebook files. Every complaint names the field.

use std::ops::RangeInclusive;
use std::path::Path;

use serde_json::{Map, Value};

use crate::cache::Cache;
use crate::common::Outcome;
use crate::format::{CODEBOOK_LEN, Format, HEAD_DIM, SKETCH_DIM};
use crate::job::{Job, Shape};

/// Even the smallest fixtures then cross the ring in pieces.
const MESSAGES: usize = 3;
/// A grid has one row of blocks for each head.
const HEADS: RangeInclusive<usize> = 1..=u16::MAX as usize;
/// With `HEADS`, this keeps every product of counts far from overflow.
const TOKENS: RangeInclusive<usize> = 1..=1 << 24;

pub struct Fixture {
    pub cache: Cache,
    pub expected: Vec<f64>,
}

pub fn read(path: &Path, codebook: Option<&[f32]>) -> Outcome<Fixture> {
    in_file(path, |fields| fixture(fields, codebook))
}

pub fn read_codebook(path: &Path) -> Outcome<Vec<f32>> {
    in_file(path, |fields| fields.floats("codebook", CODEBOOK_LEN, "one for each 9-bit index"))
}

fn in_file<T>(path: &Path, interpret: impl FnOnce(&Fields) -> Outcome<T>) -> Outcome<T> {
    let read = || {
        let text = std::fs::read_to_string(path)?;
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str(text) {
            Ok(Value::Object(fields)) => interpret(&Fields(fields)),
            Ok(other) => Err(format!("it must hold a JSON object, but holds {}", describe(&other)).into()),
            Err(error) => {
                let place = field_before(text, &error).map_or(String::new(), |name| format!(", in or after `{name}`"));
                Err(format!("it is not JSON: {error}{place}").into())
            }
        }
    };
    read().map_err(|error| format!("{}: {error}", path.display()).into())
}

/// Python writes a bare NaN, which is a syntax error, and often the whole file on one line.
fn field_before<'a>(text: &'a str, error: &serde_json::Error) -> Option<&'a str> {
    let earlier_lines: usize = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
    let (through_name, _) = text.get(..earlier_lines + error.column())?.rsplit_once("\":")?;
    Some(through_name.rsplit_once('"')?.1)
}

fn fixture(fields: &Fields, codebook: Option<&[f32]>) -> Outcome<Fixture> {
    let keys = format(fields)?;
    fields.exactly("head_dim", HEAD_DIM)?;
    fields.exactly("block_bytes", keys.block_bytes())?;
    let (tokens_field, queries_field) = match keys {
        Format::Qjl => ("n_tokens", "q_sketch"),
        Format::Polar | Format::PolarResidual => ("n_rows", "q"),
        _ => fields.exactly("blocks_per_kv", keys.blocks()).map(|()| ("n_kv", "q"))?,
    };
    let (heads, kv_heads) = if keys == Format::Qjl { qjl_heads(fields)? } else { (1, 1) };
    let tokens = fields.count(tokens_field, TOKENS)?;
    let for_each = |heads_field: &str| match keys {
        Format::Qjl => format!("for each of `{heads_field}` × `{tokens_field}`"),
        _ => format!("for each of `{tokens_field}`"),
    };

    let queries_reason = if keys == Format::Qjl { "`proj_dim` for each of `n_heads`" } else { "`head_dim`" };
    let queries = fields.floats(queries_field, heads * keys.query_len(), queries_reason)?;
    let rows_reason = format!("{} bytes {}", keys.row_bytes(), for_each("n_kv_heads"));
    let byte = |value: &Value| u8::try_from(whole_number(value)?).ok();
    let rows = fields.array("k_blocks", kv_heads * tokens * keys.row_bytes(), &rows_reason, "from 0 to 255", byte)?;
    let scores_reason = format!("one {}", for_each("n_heads"));
    let expected = fields.array("expected_scores", heads * tokens, &scores_reason, "a number", Value::as_f64)?;
    if keys == Format::Turbo3Tcq && codebook.is_none() {
        return Err("`kernel` is turbo3_tcq, which needs its `codebook`: add --codebook FILE".into());
    }

    let shape = Shape { heads, kv_heads, tokens, tokens_per_message: tokens.div_ceil(MESSAGES), repeats: 1 };
    let job = Job { keys, attention: None, shape, queries, codebook: codebook.unwrap_or_default().to_vec() };
    Ok(Fixture { cache: Cache { job, keys: rows, values: Vec::new() }, expected })
}

fn format(fields: &Fields) -> Outcome<Format> {
    let kernel = fields.get("kernel")?;
    match Format::QUANTISED_KEYS.into_iter().find(|format| kernel == format.layout_name()) {
        Some(Format::Polar) if fields.count("use_qjl", 0..=1)? == 1 => Ok(Format::PolarResidual),
        Some(format) => Ok(format),
        None => Err(unwanted("kernel", "turbo3, turbo4, turbo3_tcq, qjl or polar", kernel).into()),
    }
}

fn qjl_heads(fields: &Fields) -> Outcome<(usize, usize)> {
    fields.exactly("proj_dim", SKETCH_DIM)?;
    let (heads, kv_heads) = (fields.count("n_heads", HEADS)?, fields.count("n_kv_heads", HEADS)?);
    if !heads.is_multiple_of(kv_heads) {
        return Err(format!("`n_heads` must be a multiple of `n_kv_heads` ({kv_heads}), but is {heads}").into());
    }
    Ok((heads, kv_heads))
}

struct Fields(Map<String, Value>);

impl Fields {
    fn get(&self, name: &str) -> Outcome<&Value> {
        Ok(self.0.get(name).ok_or_else(|| format!("`{name}` is missing"))?)
    }

    fn exactly(&self, name: &str, wanted: usize) -> Outcome {
        let value = self.get(name)?;
        if whole_number(value) == Some(wanted) {
            Ok(())
        } else {
            Err(unwanted(name, &wanted.to_string(), value).into())
        }
    }

    fn count(&self, name: &str, range: RangeInclusive<usize>) -> Outcome<usize> {
        let (value, wanted) = (self.get(name)?, format!("a whole number from {} to {}", range.start(), range.end()));
        Ok(whole_number(value).filter(|count| range.contains(count)).ok_or_else(|| unwanted(name, &wanted, value))?)
    }

    fn floats(&self, name: &str, len: usize, reason: &str) -> Outcome<Vec<f32>> {
        let float = |value: &Value| Some(value.as_f64()? as f32).filter(|float| float.is_finite());
        self.array(name, len, reason, "a number that fits an f32", float)
    }

    /// `reason` says where `len` comes from, and `wanted` what `convert` accepts.
    fn array<T>(
        &self,
        name: &str,
        len: usize,
        reason: &str,
        wanted: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Outcome<Vec<T>> {
        let value = self.get(name)?;
        let items = value.as_array().ok_or_else(|| unwanted(name, "an array", value))?;
        if items.len() != len {
            return Err(format!("`{name}` must have {len} entries ({reason}), but has {}", items.len()).into());
        }
        let item =
            |(index, item)| convert(item).ok_or_else(|| unwanted(&format!("{name}[{index}]"), wanted, item).into());
        items.iter().enumerate().map(item).collect()
    }
}

/// JSON has one kind of number, so 8.0 is 8.
fn whole_number(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

fn unwanted(name: &str, wanted: &str, found: &Value) -> String {
    format!("`{name}` must be {wanted}, but is {}", describe(found))
}

fn describe(value: &Value) -> String {
    match value {
        Value::Array(_) => "an array".into(),
        Value::Object(_) => "an object".into(),
        Value::String(text) => format!("the string \"{:.40}\"", text.escape_debug().to_string()),
        other => other.to_string(),
    }
}
