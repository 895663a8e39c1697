//! Parameters, written into their query as literals, since a query is matched to summaries by its values.

use anyhow::{Context, Result, bail, ensure};
use arrow_pg::datatypes::df::deserialize_parameters_with_server_types;
use datafusion::arrow::array::Array;
use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, DecimalType};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::metadata::ScalarAndMetadata;
use datafusion::common::{ParamValues, ScalarValue};
use datafusion::sql::sqlparser::tokenizer::Token;
use pgwire::api::Type;
use pgwire::api::portal::{Format, Portal};

use crate::format::output::type_name;
use crate::sql::syntax::{self, MAX_SQL_BYTES};

fn number(token: &Token) -> Option<u16> {
    if let Token::Placeholder(name) = token { name.strip_prefix('$')?.parse().ok() } else { None }
}

pub fn count(sql: &str) -> Result<usize> {
    Ok(syntax::tokens(sql)?.iter().filter_map(|(token, _)| number(token)).max().map_or(0, usize::from))
}

fn substitute(sql: &str, literals: &[String]) -> Result<String> {
    let (mut whole, mut copied) = (String::new(), 0);
    for (token, place) in syntax::tokens(sql)? {
        let Some(number) = number(&token) else { continue };
        let literal =
            literals.get(usize::from(number).wrapping_sub(1)).with_context(|| format!("{token} was given no value"))?;
        whole.extend([&sql[copied..place.start], " ", literal, " "]);
        ensure!(whole.len() <= MAX_SQL_BYTES, "with its parameters, a query may have at most {MAX_SQL_BYTES} bytes");
        copied = place.end;
    }
    Ok(whole + &sql[copied..])
}

/// `promised` are the types that the client was told, if it asked.
pub fn bind<S: Clone>(sql: &str, portal: &Portal<S>, promised: &[Type]) -> Result<String> {
    let count = portal.parameter_len();
    ensure!(
        !matches!(&portal.parameter_format, Format::Individual(formats) if formats.len() != count),
        "each parameter needs one format"
    );
    let tokens = syntax::tokens(sql)?;
    let of_any = |three: &[(Token, _)]| {
        number(&three[2].0).filter(|_| ["ANY", "ALL"].contains(&three[0].0.to_string().to_uppercase().as_str()))
    };
    let lists: Vec<_> = tokens.windows(3).filter_map(of_any).collect();
    let kind = |at: usize| {
        let is_counted =
            |kind: &&Type| [Type::INT2, Type::INT4, Type::INT8, Type::FLOAT8, Type::NUMERIC].contains(kind);
        let promised = promised.get(at).filter(|kind| portal.parameter_format.is_binary(at) || is_counted(kind));
        // Text of no stated type means what it would mean between quotes.
        let otherwise = if lists.contains(&(at as u16 + 1)) { &Type::TEXT_ARRAY } else { &Type::TEXT };
        Some(promised.unwrap_or(otherwise))
    };
    let kinds = Vec::from_iter((0..count).map(kind));
    let ParamValues::List(values) = deserialize_parameters_with_server_types(portal, &[], &kinds)? else {
        bail!("parameters are a list")
    };
    let written = |(at, value): (usize, &ScalarAndMetadata)| {
        let is_instant =
            portal.statement.parameter_types.get(at).and_then(Option::as_ref).or(kinds[at]) == Some(&Type::TIMESTAMPTZ);
        let sent = portal.parameters[at].as_ref().filter(|_| portal.parameter_format.is_text(at));
        // The library drops a time's zone, and undoes escapes that a text does not have.
        match (sent.map(|bytes| str::from_utf8(bytes)).transpose()?, value.value()) {
            (_, ScalarValue::TimestampMicrosecond(time, _)) if is_instant => {
                literal(&ScalarValue::TimestampMicrosecond(*time, Some("UTC".into())))
            }
            (Some(text), ScalarValue::Utf8(_)) => literal(&text.into()),
            (Some(text), ScalarValue::List(list)) if list.value_type() == DataType::Utf8 => list_of_texts(text),
            (_, value) => literal(value),
        }
    };
    substitute(sql, &values.iter().enumerate().map(written).collect::<Result<Vec<_>>>()?)
}

fn list_of_texts(array: &str) -> Result<String> {
    let items = array.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).filter(|items| !items.starts_with('{'));
    let items =
        items.filter(|items| !items.to_uppercase().contains("\"NULL\"")).context("send this array in binary form")?;
    let mut reader = csv::ReaderBuilder::new().has_headers(false).escape(Some(b'\\')).from_reader(items.as_bytes());
    let items = reader.records().next().transpose()?.unwrap_or_default();
    let item = |text: &str| literal(&(!text.eq_ignore_ascii_case("NULL")).then_some(text).into());
    Ok(format!("[{}]", items.iter().map(item).collect::<Result<Vec<_>>>()?.join(", ")))
}

/// With values that are good enough to plan it by.
pub fn bind_examples(sql: &str, types: &[Type]) -> Result<String> {
    let example = |kind: &Type| match *kind {
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => "1",
        Type::NUMERIC => "0.5",
        Type::FLOAT4 | Type::FLOAT8 => "CAST(0.5 AS DOUBLE)",
        Type::BOOL => "true",
        Type::DATE => "DATE '2000-01-01'",
        Type::TIMESTAMP | Type::TIMESTAMPTZ => "TIMESTAMP '2000-01-01'",
        Type::INTERVAL => "INTERVAL '1 day'",
        Type::TEXT | Type::VARCHAR => "CAST(NULL AS TEXT)",
        _ if kind.name().starts_with('_') => "[NULL]",
        _ => "NULL",
    };
    substitute(sql, &types.iter().map(|kind| example(kind).to_owned()).collect::<Vec<_>>())
}

fn literal(value: &ScalarValue) -> Result<String> {
    let text = || anyhow::Ok(array_value_to_string(&value.to_array()?, 0)?);
    let quoted = || text().map(|text| format!("'{}'", text.replace('\'', "''")));
    Ok(match (value, value.data_type()) {
        _ if value.is_null() => "NULL".to_owned(),
        (ScalarValue::Decimal128(Some(digits), _, scale), _) => {
            format!("({})", Decimal128Type::format_decimal(*digits, DECIMAL128_MAX_PRECISION, *scale))
        }
        (ScalarValue::List(list), _) => {
            let items = list.value(0);
            let items = (0..items.len()).map(|item| literal(&ScalarValue::try_from_array(&items, item)?));
            format!("[{}]", items.collect::<Result<Vec<_>>>()?.join(", "))
        }
        (_, kind) if kind.is_integer() || kind == DataType::Boolean => format!("({})", text()?),
        (_, DataType::Utf8) => quoted()?,
        (_, DataType::Binary) => format!("X{}", quoted()?),
        (_, kind) => format!("CAST({} AS {})", quoted()?, type_name(&kind)),
    })
}
