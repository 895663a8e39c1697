//! The part of a plan that works row by row: filters, projections and `unnest`.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{filter_record_batch, take};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::{Failure, RowExpr, display};

#[derive(Debug, Default)]
pub struct RowPlan(Vec<Step>);

#[derive(Debug)]
enum Step {
    Filter(Term),
    Project(Vec<Term>),
    Unnest(usize),
}

#[derive(Debug)]
struct Term {
    name: String,
    expr: RowExpr,
    /// The input's column, if it is no more than that.
    column: Option<usize>,
}

pub struct Selected {
    pub rows: RecordBatch,
    /// For each row, the input's that it came from.
    pub origins: Vec<usize>,
    /// Each with its expression, and the input's row.
    pub failures: Vec<(String, Failure)>,
}

/// Columns are found by their position, so their names and fields do not matter.
pub fn batch_of(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let schema = Schema::new(Vec::from_iter(columns.iter().map(|own| Field::new("", own.data_type().clone(), true))));
    Ok(RecordBatch::try_new_with_options(
        schema.into(),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
}

/// The same with columns that name no table.
pub fn unqualified(expr: &Expr) -> Result<Expr> {
    rename_columns(expr, |column| Ok(column.name.clone()))
}

fn rename_columns(expr: &Expr, name: impl Fn(&Column) -> datafusion::error::Result<String>) -> Result<Expr> {
    let renamed = expr.clone().transform_up(|expr| {
        Ok(match expr {
            Expr::Column(column) => Transformed::yes(Expr::Column(Column::new_unqualified(name(&column)?))),
            Expr::Alias(alias) => Transformed::yes(*alias.expr),
            other => Transformed::no(other),
        })
    });
    Ok(renamed?.data)
}

impl Term {
    fn new(expr: &Expr, input: &DFSchema) -> Result<Term> {
        let numbered =
            input.fields().iter().enumerate().map(|(at, own)| own.as_ref().clone().with_name(at.to_string()));
        let schema: SchemaRef = Arc::new(Schema::new(Vec::from_iter(numbered.map(|own| own.with_nullable(true)))));
        let by_number = rename_columns(expr, |column| Ok(input.index_of_column(column)?.to_string()))?;
        Ok(Term {
            name: display(&unqualified(expr)?),
            expr: RowExpr::new(&by_number, &schema).ok().context("a stream's expression may use only its own row")?,
            column: by_number.try_as_col().and_then(|column| column.name.parse().ok()),
        })
    }
}

impl RowPlan {
    /// Also gives the node below it.
    pub fn of(plan: &LogicalPlan) -> Result<(RowPlan, &LogicalPlan)> {
        let (input, steps) = match plan {
            LogicalPlan::SubqueryAlias(alias) => (&alias.input, Vec::new()),
            LogicalPlan::Filter(filter) => {
                let step = |part| Term::new(part, filter.input.schema()).map(Step::Filter);
                (&filter.input, split_conjunction(&filter.predicate).into_iter().map(step).collect::<Result<_>>()?)
            }
            LogicalPlan::Projection(projection) => {
                let terms = projection.expr.iter().map(|expr| Term::new(expr, projection.input.schema()));
                (&projection.input, vec![Step::Project(terms.collect::<Result<_>>()?)])
            }
            LogicalPlan::Unnest(unnest) => {
                let ([(at, list)], []) = (&unnest.list_type_columns[..], &unnest.struct_type_columns[..]) else {
                    bail!(
                        "a SELECT of a stream can unnest one array; nest SELECTs for more, and name a STRUCT's fields"
                    )
                };
                let is_list = matches!(unnest.input.schema().field(*at).data_type(), DataType::List(_));
                ensure!(
                    is_list && list.depth == 1,
                    "a SELECT of a stream can unnest an array once; nest SELECTs for more"
                );
                (&unnest.input, vec![Step::Unnest(*at)])
            }
            _ => return Ok((RowPlan::default(), plan)),
        };
        let (mut rows, leaf) = RowPlan::of(input)?;
        rows.0.extend(steps);
        Ok((rows, leaf))
    }

    pub fn unnests(&self) -> bool {
        self.0.iter().any(|step| matches!(step, Step::Unnest(_)))
    }

    /// The input's column that an output's is, unchanged.
    pub fn input_of(&self, output: usize) -> Option<usize> {
        self.0.iter().rev().try_fold(output, |column, step| match step {
            Step::Project(terms) => terms[column].column,
            Step::Unnest(at) if *at == column => None,
            _ => Some(column),
        })
    }

    pub fn run(&self, mut rows: RecordBatch, wanted: &BooleanBuffer) -> Result<Selected> {
        let (mut wanted, mut origins, mut failures) = (wanted.clone(), Vec::from_iter(0..rows.num_rows()), Vec::new());
        for step in &self.0 {
            if !matches!(step, Step::Filter(_)) {
                keep_wanted(&mut rows, &mut origins, &mut wanted)?;
            }
            let mut evaluate = |term: &Term| {
                let mut failed = Vec::new();
                let values = term.expr.evaluate_each(&rows, &wanted, &mut failed);
                let named = |own: Failure| (term.name.clone(), Failure { row: origins[own.row], ..own });
                failures.extend(failed.into_iter().map(named));
                values
            };
            match step {
                Step::Filter(term) => wanted = &RowExpr::holds(&evaluate(term)?) & &wanted,
                Step::Project(terms) => {
                    rows = batch_of(terms.iter().map(evaluate).collect::<Result<_>>()?, rows.num_rows())?
                }
                Step::Unnest(at) => {
                    (rows, origins) = unnest(&rows, *at, &origins)?;
                    wanted = BooleanBuffer::new_set(origins.len());
                }
            }
        }
        keep_wanted(&mut rows, &mut origins, &mut wanted)?;
        Ok(Selected { rows, origins, failures })
    }
}

fn keep_wanted(rows: &mut RecordBatch, origins: &mut Vec<usize>, wanted: &mut BooleanBuffer) -> Result<()> {
    if wanted.count_set_bits() < wanted.len() {
        *rows = filter_record_batch(rows, &BooleanArray::new(wanted.clone(), None))?;
        *origins = wanted.set_indices().map(|row| origins[row]).collect();
        *wanted = BooleanBuffer::new_set(origins.len());
    }
    Ok(())
}

fn unnest(rows: &RecordBatch, at: usize, origins: &[usize]) -> Result<(RecordBatch, Vec<usize>)> {
    let lists = rows.column(at).as_list::<i32>();
    let items =
        |row: usize| (lists.offsets()[row]..lists.offsets()[row + 1]).map(move |item| (row as u32, item as u32));
    let (parents, items): (Vec<_>, Vec<_>) =
        (0..lists.len()).filter(|row| lists.is_valid(*row)).flat_map(items).unzip();
    let origins: Vec<_> = parents.iter().map(|row| origins[*row as usize]).collect();
    let (parents, items) = (UInt32Array::from(parents), UInt32Array::from(items));
    let column = |(own, column): (usize, &ArrayRef)| {
        Ok(if own == at { take(lists.values(), &items, None) } else { take(column, &parents, None) }?)
    };
    Ok((batch_of(rows.columns().iter().enumerate().map(column).collect::<Result<_>>()?, origins.len())?, origins))
}
