//! JSON values to a column's type. A value is read whenever nothing is lost.

use std::sync::Arc;

use anyhow::{Result, bail};
use datafusion::arrow::array::{
    ArrayRef, ArrowPrimitiveType, BooleanArray, ListArray, NullBufferBuilder, PrimitiveArray, StringArray, StructArray,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Field, FieldRef, Fields, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType,
};
use jiter::Jiter;

use super::Flaw;
use super::object::ObjectScanner;
use super::token::{Kind, Token};
use crate::format::number::{self, Extra};
use crate::format::{Spelling, TIMESTAMPS, excerpt};
use crate::time::TimeParser;

pub struct Context<'a> {
    pub data: &'a [u8],
    pub spelling: &'a Spelling,
    pub flaws: Vec<Flaw>,
}

pub struct Converter {
    target: Target,
    method: Method,
}

struct Target {
    path: String,
    kind: DataType,
    /// Why a value is bad.
    reason: String,
}

enum Method {
    Boolean,
    Int,
    BigInt,
    Double,
    Decimal { limit: u128, scale: i32 },
    Text,
    Timestamp(TimeParser),
    Struct(Fields, ObjectScanner, Vec<Converter>),
    Array(FieldRef, Box<Converter>),
}

impl Converter {
    pub fn new(field: &Field, path: &str, spelling: &Spelling) -> Result<Converter> {
        let (method, expected) = match field.data_type() {
            DataType::Boolean => (Method::Boolean, "a BOOLEAN".to_owned()),
            DataType::Int32 => (Method::Int, "an INT".to_owned()),
            DataType::Int64 => (Method::BigInt, "a BIGINT".to_owned()),
            DataType::Float64 => (Method::Double, "a DOUBLE".to_owned()),
            DataType::Decimal128(digits, scale) => (
                Method::Decimal { limit: 10u128.pow((*digits).into()), scale: (*scale).into() },
                format!("a DECIMAL({digits}, {scale})"),
            ),
            DataType::Utf8 => (Method::Text, "a TEXT".to_owned()),
            DataType::Timestamp(..) => (Method::Timestamp(spelling.time_parser()?), expected_time(spelling)),
            DataType::Struct(fields) => {
                let child = |field: &FieldRef| Converter::new(field, &format!("{path}.{}", field.name()), spelling);
                let children = fields.iter().map(child).collect::<Result<_>>()?;
                (Method::Struct(fields.clone(), ObjectScanner::new(fields), children), "an object".to_owned())
            }
            DataType::List(item) => {
                (Method::Array(item.clone(), Box::new(Converter::new(item, path, spelling)?)), "an array".to_owned())
            }
            other => bail!("JSON cannot be read as {other}"),
        };
        let target =
            Target { path: path.to_owned(), kind: field.data_type().clone(), reason: format!("not {expected}") };
        Ok(Converter { target, method })
    }

    pub fn convert(&mut self, tokens: &[Token], context: &mut Context) -> Result<ArrayRef> {
        let (target, data) = (&self.target, context.data);
        let whole = |text: &[u8], separator| number::scaled(text, separator, 0, Extra::Refuse);
        Ok(match &mut self.method {
            Method::Int => {
                target.primitive::<Int32Type>(tokens, context, |text, point| whole(text, point)?.try_into().ok())
            }
            Method::BigInt => {
                target.primitive::<Int64Type>(tokens, context, |text, point| whole(text, point)?.try_into().ok())
            }
            Method::Double => target.primitive::<Float64Type>(tokens, context, number::float),
            &mut Method::Decimal { limit, scale } => {
                target.primitive::<Decimal128Type>(tokens, context, |text, point| {
                    number::scaled(text, point, scale, Extra::RoundHalfAway)
                        .filter(|value| value.unsigned_abs() < limit)
                })
            }
            Method::Timestamp(parser) => {
                let unit = context.spelling.time_unit;
                target.primitive::<TimestampMicrosecondType>(tokens, context, |text, point| {
                    let counted = || number::scaled(text, point, unit? as i32, Extra::RoundDown)?.try_into().ok();
                    parser.parse(text).or_else(counted).filter(|time| TIMESTAMPS.contains(time))
                })
            }
            Method::Boolean => {
                let read = |(row, token)| target.scalar(row, token, context, &mut boolean);
                Arc::new(tokens.iter().enumerate().map(read).collect::<BooleanArray>())
            }
            Method::Text => {
                let (mut bytes, mut ends, mut nulls) = (Vec::new(), vec![0], NullBufferBuilder::new(tokens.len()));
                ends.reserve(tokens.len());
                for (row, token) in tokens.iter().enumerate() {
                    let text = token.text(data);
                    match &text {
                        Some(text) => bytes.extend_from_slice(text),
                        None => target.expect_null(row, token, context),
                    }
                    nulls.append(text.is_some());
                    ends.push(bytes.len() as i32);
                }
                Arc::new(StringArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), nulls.finish())?)
            }
            Method::Struct(fields, scanner, children) => {
                let mut table = scanner.table(tokens.len());
                let valid = target.nested(Kind::Object, tokens, context, |row, token| {
                    scanner.scan(data, token.start as usize..token.end as usize, &mut table, row).ok()
                });
                let convert = |(index, child): (usize, &mut Converter)| child.convert(table.column(index), context);
                let columns = children.iter_mut().enumerate().map(convert).collect::<Result<_>>()?;
                Arc::new(StructArray::try_new(fields.clone(), columns, Some(valid))?)
            }
            Method::Array(item, child) => {
                let (mut items, mut lengths) = (Vec::new(), vec![0; tokens.len()]);
                let valid = target.nested(Kind::Array, tokens, context, |row, token| {
                    let mut parser = Jiter::new(token.written(data));
                    let mut next = parser.next_array().ok()?;
                    while next.is_some() {
                        items.push(Token::next(&mut parser, token.start as usize).ok()?);
                        lengths[row] += 1;
                        next = parser.array_step().ok()?;
                    }
                    Some(())
                });
                let (offsets, earlier_flaws) = (OffsetBuffer::<i32>::from_lengths(lengths), context.flaws.len());
                let values = child.convert(&items, context)?;
                for flaw in &mut context.flaws[earlier_flaws..] {
                    flaw.row = offsets.partition_point(|&start| start as usize <= flaw.row) - 1;
                }
                Arc::new(ListArray::try_new(item.clone(), offsets, values, Some(valid))?)
            }
        })
    }
}

impl Target {
    #[inline(always)]
    fn primitive<T: ArrowPrimitiveType>(
        &self,
        tokens: &[Token],
        context: &mut Context,
        mut read: impl FnMut(&[u8], u8) -> Option<T::Native>,
    ) -> ArrayRef {
        let (mut values, mut nulls) = (Vec::with_capacity(tokens.len()), NullBufferBuilder::new(tokens.len()));
        for (row, token) in tokens.iter().enumerate() {
            let value = self.scalar(row, token, context, &mut read);
            nulls.append(value.is_some());
            values.push(value.unwrap_or_default());
        }
        Arc::new(PrimitiveArray::<T>::new(values.into(), nulls.finish()).with_data_type(self.kind.clone()))
    }

    /// `read` gets the value's text and its decimal separator.
    #[inline(always)]
    fn scalar<T>(
        &self,
        row: usize,
        token: &Token,
        context: &mut Context,
        read: &mut impl FnMut(&[u8], u8) -> Option<T>,
    ) -> Option<T> {
        let unescaped;
        let (text, separator) = match token.kind {
            Kind::Number => (token.written(context.data), b'.'),
            _ => {
                unescaped = token.text(context.data)?;
                (unescaped.trim_ascii(), context.spelling.decimal_separator)
            }
        };
        if context.spelling.null_values.iter().any(|null| null.as_bytes() == text) {
            return None;
        }
        let value = read(text, separator);
        if value.is_none() {
            self.report(row, token, context);
        }
        value
    }

    /// Hands `read` the tokens of `kind`, and says which rows those were.
    fn nested(
        &self,
        kind: Kind,
        tokens: &[Token],
        context: &mut Context,
        mut read: impl FnMut(usize, &Token) -> Option<()>,
    ) -> NullBuffer {
        let is_valid = |(row, token): (usize, &Token)| {
            (token.kind == kind && read(row, token).is_some())
                || self.scalar(row, token, context, &mut |_, _| None::<()>).is_some()
        };
        tokens.iter().enumerate().map(is_valid).collect()
    }

    fn expect_null(&self, row: usize, token: &Token, context: &mut Context) {
        if token.kind != Kind::Null {
            self.report(row, token, context);
        }
    }

    #[cold]
    fn report(&self, row: usize, token: &Token, context: &mut Context) {
        let excerpt = excerpt(token.written(context.data));
        context.flaws.push(Flaw { row, field: Some(self.path.clone()), reason: self.reason.clone(), excerpt });
    }
}

fn expected_time(spelling: &Spelling) -> String {
    match (&spelling.time_format, spelling.time_unit) {
        (Some(format), _) => format!("a time in the format '{format}'"),
        (None, Some(_)) => "a time".to_owned(),
        (None, None) => {
            "a time like 2024-03-01 12:00:00; other spellings need time_format, and numbers time_unit".to_owned()
        }
    }
}

fn boolean(text: &[u8], _separator: u8) -> Option<bool> {
    let is_one_of = |names: [&str; 5]| names.iter().any(|name| text.eq_ignore_ascii_case(name.as_bytes()));
    let is_true = is_one_of(["true", "t", "yes", "y", "1"]);
    (is_true || is_one_of(["false", "f", "no", "n", "0"])).then_some(is_true)
}
