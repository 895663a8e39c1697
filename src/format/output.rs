//! Answers as a table, JSON Lines or CSV.

use std::borrow::Cow;
use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, FieldRef, Float64Type, Schema};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, WriterBuilder, make_encoder,
};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::arrow::util::pretty::pretty_format_batches_with_options;

pub fn json(rows: &RecordBatch, out: impl Write) -> Result<()> {
    let builder = WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(NonFiniteAsText));
    let mut writer = builder.build::<_, LineDelimited>(out);
    writer.write(rows)?;
    Ok(writer.finish()?)
}

pub fn csv(rows: &RecordBatch, out: impl Write) -> Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(rows.schema_ref().fields().iter().map(|field| inert(field.name()).into_owned()))?;
    let columns = texts(rows)?;
    for row in 0..rows.num_rows() {
        for (texts, column) in columns.iter().zip(rows.columns()) {
            let text = if texts.is_null(row) { "" } else { texts.value(row) };
            writer
                .write_field(if column.data_type().is_numeric() { Cow::from(text) } else { inert(text) }.as_bytes())?;
        }
        writer.write_record(None::<&[u8]>)?;
    }
    Ok(writer.flush()?)
}

pub fn table(rows: &RecordBatch, mut out: impl Write) -> Result<()> {
    let shown = |(field, texts): (&FieldRef, StringArray)| {
        let texts: StringArray = texts.iter().map(|text| text.map(printable)).collect();
        (printable(field.name()).into_owned(), Arc::new(texts) as ArrayRef)
    };
    let shown = RecordBatch::try_from_iter(Schema::fields(rows.schema_ref()).iter().zip(texts(rows)?).map(shown))?;
    Ok(writeln!(out, "{}", pretty_format_batches_with_options(&[shown], &FormatOptions::new().with_null("NULL"))?)?)
}

/// Escapes control characters, which a terminal would obey.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Marks as text what a spreadsheet would run as a formula.
fn inert(text: &str) -> Cow<'_, str> {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}").into() } else { text.into() }
}

/// Each column as text. Lists and structs are JSON.
pub fn texts(rows: &RecordBatch) -> Result<Vec<StringArray>> {
    let json_options =
        EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(NonFiniteAsText));
    let column_texts = |(field, column): (&FieldRef, &ArrayRef)| -> Result<StringArray> {
        let nulls = column.logical_nulls();
        let present =
            (0..column.len()).map(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then_some(row));
        if field.data_type().is_nested() {
            let mut encoder = make_encoder(field, column, &json_options)?;
            let mut text = |row| {
                let mut bytes = Vec::new();
                encoder.encode(row, &mut bytes);
                String::from_utf8_lossy(&bytes).into_owned()
            };
            return Ok(present.map(|row| row.map(&mut text)).collect());
        }
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
        Ok(present
            .map(|row| row.map(|row| formatter.value(row).try_to_string()).transpose())
            .collect::<Result<_, _>>()?)
    };
    rows.schema_ref().fields().iter().zip(rows.columns()).map(column_texts).collect()
}

/// JSON has no infinity and no NaN. Arrow would write null for them, which means something else.
#[derive(Debug)]
struct NonFiniteAsText;

struct FloatEncoder<'a>(&'a [f64]);

impl EncoderFactory for NonFiniteAsText {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder = || Box::new(FloatEncoder(array.as_primitive::<Float64Type>().values()));
        Ok((*array.data_type() == DataType::Float64).then(|| NullableEncoder::new(encoder(), array.nulls().cloned())))
    }
}

impl Encoder for FloatEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.0[row] {
            f64::INFINITY => out.extend(b"\"Infinity\""),
            f64::NEG_INFINITY => out.extend(b"\"-Infinity\""),
            float if float.is_nan() => out.extend(b"\"NaN\""),
            float => serde_json::to_writer(out, &float).expect("writing to memory cannot fail"),
        }
    }
}
