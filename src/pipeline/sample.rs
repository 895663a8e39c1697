//! `CREATE SAMPLE`: a summary whose one measure keeps rows, and whose dimensions are its strata.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::{Expr, lit};

use super::options::Options;
use super::statement::DeclaredSample;
use super::{Measure, Metadata, Problem, Source, Summary};
use crate::sql::{self, syntax};
use crate::summary::sample::Sampler;
use crate::summary::{Kind, values};

const DEFAULT_SIZE: usize = 1000;
const DEFAULT_TILT: &str = "1 hour for 7 days, 1 day";
/// The arguments of [`sql::sample_row`] before the columns.
const LEADING_ARGUMENTS: usize = 3;

fn column(name: &str) -> Expr {
    Expr::Column(Column::new_unqualified(name))
}

pub(super) fn plan(declared: &DeclaredSample, sources: &[Arc<Source>], problems: &mut Vec<Problem>) -> Option<Summary> {
    let Some(source) = sources.iter().find(|source| source.name == syntax::name(&declared.source)) else {
        let names: Vec<_> = sources.iter().map(|source| source.name.as_str()).collect();
        let message = format!("there is no source {}; the sources are: {}", declared.source, names.join(", "));
        problems.push(Problem::at(declared.source.span, message));
        return None;
    };
    let field = |name: &str| -> Result<FieldRef> {
        let found =
            source.schema.fields().find(name).with_context(|| format!("{} has no column {name}", source.name))?.1;
        ensure!(
            values::is_plain(found.data_type()),
            "{name} is not a plain value; sample computed columns of its parts"
        );
        ensure!(name != Summary::WEIGHT_COLUMN, "{name} is the name of each sampled row's weight");
        Ok(found.clone())
    };
    let (earlier_problems, mut fields) = (problems.len(), Vec::from_iter(field(&source.event_time)));
    for name in &declared.columns {
        match field(&syntax::name(name)) {
            Ok(found) => fields.push(found),
            Err(error) => problems.push(Problem::at(name.span, error.to_string())),
        }
    }
    let named =
        |name: &str| field(name.trim()).or_else(|error| field(&name.trim().to_ascii_lowercase()).or(Err(error)));
    let mut options = Options::new(&declared.options, &["size", "tilt", "stratify_by", "weight"], problems);
    let size = options.get("size", |text| {
        let size = text.parse().ok().filter(|size| (10..=100_000).contains(size));
        size.with_context(|| format!("'{text}' is not a whole number from 10 to 100000"))
    });
    let tilt = options.get("tilt", str::parse).unwrap_or_else(|| DEFAULT_TILT.parse().expect("a valid tilt"));
    let strata: Vec<_> = options.get("stratify_by", |names| names.split(',').map(named).collect()).unwrap_or_default();
    let weight = options.get("weight", |name| {
        Some(named(name)?)
            .filter(|weight| weight.data_type().is_numeric())
            .with_context(|| format!("{name} is not a number"))
    });

    let mut columns: Vec<FieldRef> = Vec::new();
    for field in fields.iter().chain(&strata).chain(&weight) {
        columns.extend((!columns.contains(field)).then(|| field.clone()));
    }
    let numbers = columns.iter().filter(|field| field.data_type().is_numeric()).count();
    let sampler = Sampler { size: size.unwrap_or(DEFAULT_SIZE), is_weighted: weight.is_some(), numbers };
    let weight = weight.map_or(lit(ScalarValue::Null), |weight| column(weight.name()));
    let leading: [_; LEADING_ARGUMENTS] = [column(Metadata::Partition.name()), column(Metadata::Offset.name()), weight];
    let input =
        sql::sample_row().call(leading.into_iter().chain(columns.iter().map(|field| column(field.name()))).collect());
    let measure = Measure {
        kind: Kind::of(sampler),
        inputs: vec![input],
        input_types: vec![DataType::Binary],
        filters: Vec::new(),
    };
    (problems.len() == earlier_problems).then(|| Summary {
        name: syntax::name(&declared.name),
        source: source.clone(),
        tilt,
        filters: Vec::new(),
        dimensions: strata.iter().map(|field| (column(field.name()), field.data_type().clone())).collect(),
        measures: vec![measure],
        query: None,
    })
}

impl Summary {
    /// In a sample's listing, how many events a row stands for.
    pub const WEIGHT_COLUMN: &str = "_weight";

    pub fn sampler(&self) -> Option<Sampler> {
        self.measures.first()?.kind.summary().copied()
    }

    /// The event time is the first. There are none unless it is a sample.
    pub fn sampled_columns(&self) -> Vec<FieldRef> {
        let (Some(_), Some(Expr::ScalarFunction(call))) =
            (self.sampler(), self.measures.first().and_then(|own| own.inputs.first()))
        else {
            return Vec::new();
        };
        let field = |argument: &Expr| Some(self.source.schema.fields().find(&argument.try_as_col()?.name)?.1.clone());
        call.args[LEADING_ARGUMENTS..].iter().filter_map(field).collect()
    }
}
