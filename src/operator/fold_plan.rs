//! A build, compiled once for all partitions.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::logical_expr::Expr;

use super::events::NamedExpr;
use crate::format::Flaw;
use crate::pipeline::Summary;
use crate::sql::{self, RowExpr};
use crate::store::BuildId;
use crate::summary::NO_CELL;

#[derive(Debug)]
pub struct FoldPlan {
    pub build: BuildId,
    pub summary: Arc<Summary>,
    /// Whether it counts towards a record's outcome, as retired builds and branches do not.
    pub is_current: bool,
    filters: Vec<NamedExpr>,
    dimensions: Vec<NamedExpr>,
    inputs: Vec<Input>,
    /// For each column and expression that the build uses, the measures that a bad value of it
    /// touches. `None` stands for all, when it is a filter or a dimension.
    touched: HashMap<String, Option<Vec<usize>>>,
}

/// What some measures fold: it is evaluated once for all of them.
#[derive(Debug)]
struct Input {
    value: Option<NamedExpr>,
    filters: Vec<NamedExpr>,
    measures: Vec<usize>,
}

pub struct Grouped {
    pub passed_filter: BooleanBuffer,
    pub dimensions: Vec<ArrayRef>,
}

/// One after another, so that a condition may guard the next.
fn narrow(
    rows: &RecordBatch,
    mut wanted: BooleanBuffer,
    filters: &[NamedExpr],
    flaws: &mut Vec<Flaw>,
) -> Result<BooleanBuffer> {
    for filter in filters {
        wanted &= &RowExpr::holds(&filter.evaluate(rows, &wanted, flaws)?);
    }
    Ok(wanted)
}

impl FoldPlan {
    pub fn new(build: BuildId, summary: Arc<Summary>, is_current: bool) -> Result<FoldPlan> {
        let compile = |expr: &Expr| NamedExpr::new(expr, &summary.source);
        let compile_all = |exprs: &[Expr]| exprs.iter().map(compile).collect::<Result<Vec<_>>>();
        let names = |expr: &Expr| summary.source.columns_behind(expr).into_iter().chain([sql::display(expr)]);
        let (mut inputs, mut touched) = (Vec::<Input>::new(), HashMap::<_, Option<Vec<_>>>::new());
        for (number, measure) in summary.measures.iter().enumerate() {
            let is_shared = |input: &&mut Input| {
                let first = &summary.measures[input.measures[0]];
                (&first.input, &first.filters) == (&measure.input, &measure.filters)
            };
            if let Some(input) = inputs.iter_mut().find(is_shared) {
                input.measures.push(number);
            } else {
                let value = measure.input.as_ref().map(compile).transpose()?;
                inputs.push(Input { value, filters: compile_all(&measure.filters)?, measures: vec![number] });
            }
            for name in measure.input.iter().chain(&measure.filters).flat_map(names) {
                touched.entry(name).or_default().get_or_insert_default().push(number);
            }
        }
        let grouping = summary.filters.iter().chain(summary.dimensions.iter().map(|(expr, _)| expr));
        touched.extend(grouping.flat_map(names).map(|name| (name, None)));
        let dimensions = summary.dimensions.iter().map(|(expr, _)| compile(expr)).collect::<Result<_>>()?;
        Ok(FoldPlan {
            build,
            is_current,
            filters: compile_all(&summary.filters)?,
            dimensions,
            inputs,
            touched,
            summary,
        })
    }

    /// Which of the `wanted` rows pass its filters, and their dimensions.
    pub fn group(&self, rows: &RecordBatch, wanted: &BooleanBuffer, flaws: &mut Vec<Flaw>) -> Result<Grouped> {
        let passed_filter = narrow(rows, wanted.clone(), &self.filters, flaws)?;
        let dimensions = self.dimensions.iter().map(|dimension| dimension.evaluate(rows, &passed_filter, flaws));
        Ok(Grouped { dimensions: dimensions.collect::<Result<_>>()?, passed_filter })
    }

    /// Hands `update` each measure's values, and of each list of the rows' `cells` those that it is to fold.
    pub fn measure(
        &self,
        rows: &RecordBatch,
        wanted: &BooleanBuffer,
        cells: &[Vec<u32>],
        flaws: &mut Vec<Flaw>,
        update: &mut impl FnMut(usize, &dyn Array, &[Vec<u32>]) -> Result<()>,
    ) -> Result<()> {
        for input in &self.inputs {
            let wanted = narrow(rows, wanted.clone(), &input.filters, flaws)?;
            let values: ArrayRef = match &input.value {
                Some(value) => value.evaluate(rows, &wanted, flaws)?,
                None => Arc::new(BooleanArray::new(wanted.clone(), None)),
            };
            let only_wanted = |level: &Vec<u32>| {
                level.iter().zip(&wanted).map(|(&cell, keep)| if keep { cell } else { NO_CELL }).collect()
            };
            let filtered: Option<Vec<_>> = (!input.filters.is_empty()).then(|| cells.iter().map(only_wanted).collect());
            input
                .measures
                .iter()
                .try_for_each(|&measure| update(measure, &values, filtered.as_deref().unwrap_or(cells)))?;
        }
        Ok(())
    }

    /// The measures that a bad value of `field` touches, if the build uses it or what it is part of.
    pub fn touched_by(&self, field: &str) -> Option<&Option<Vec<usize>>> {
        self.touched.get(field.split('.').next()?).or_else(|| self.touched.get(field))
    }
}
